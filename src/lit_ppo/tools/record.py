"""`test --record`: writing the episodes that were played as a Minari dataset."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from lit_ppo.envs.inspection import abilities_of
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.envs.spaces.masks import KEY
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.evaluation import Score
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import require
from lit_ppo.support.sharing import blanked_keys, shareable
from lit_ppo.support.trees import concat, map_tensors, to_serializable
from lit_ppo.types import Segment

FIELDS = ("step", "next_obs", "action", "reward", "terminated", "truncated")  # of a segment
PARTIAL = ".partial"  # a crash may leave such a folder
DATASET_ID = re.compile(r"([\w-][\w/-]*[\w-]/)?[\w-]+-v\d+")


def check(folder: Path, policy: Policy) -> None:
    """Refuse what cannot be recorded, before any episode is played."""
    require("minari", "minari", "h5py")
    if policy.spec.teams:
        raise BadInput("--record needs an env with one agent, as Minari's datasets have.")
    if folder.exists() and (not folder.is_dir() or {*folder.iterdir()} - {*folder.glob(f"{PARTIAL}*")}):
        raise BadInput(f"--record would overwrite {folder}. Give a new or an empty folder.")
    _dataset_id(folder)


@contextmanager
def recording(folder: Path, maker: EnvMaker, envs: VectorEnv) -> Iterator["Recorder"]:
    """Write the dataset under another name, and move it into place once it is whole."""
    dataset_id = _dataset_id(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # Minari's storage cannot size a dataset at a relative path.
    with TemporaryDirectory(prefix=PARTIAL, dir=folder.absolute()) as partial:
        yield Recorder(Path(partial, "data"), dataset_id, maker, envs)
        Path(partial, "data").rename(folder / "data")
    namespace = dataset_id.rpartition("/")[0]
    namespaces = import_module("minari.namespace")
    if namespace and namespace not in namespaces.list_local_namespaces():
        namespaces.create_namespace(namespace)


class Recorder:
    """Takes each batch of episodes from `play_episodes`."""

    def __init__(self, path: Path, dataset_id: str, maker: EnvMaker, envs: VectorEnv) -> None:
        self.minari = import_module("minari")
        self.has_seeds = abilities_of(envs).seeds_each_env
        self.observations = Layout(envs.single_observation_space, "obs")
        self.actions = Layout(envs.single_action_space, "action")
        spaces = (self.observations.space, self.actions.space)
        self.storage = self.minari.dataset.minari_storage.MinariStorage.new(
            path, *spaces, _env_spec(maker), jpeg_encoding=False
        )
        self.storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": version("minari"),
                "algorithm_name": "lit_ppo",
                "description": f"Episodes of {shareable(to_serializable(maker.env))}, played by a lit_ppo policy.",
            }
        )

    def __call__(self, seeds: range, scores: list[Score], segments: list[Segment]) -> None:
        columns = concat([{name: getattr(segment, name) for name in FIELDS} for segment in segments])
        episodes = []
        for env, (seed, score) in enumerate(zip(seeds, scores, strict=True)):
            times = columns["step"].active[: score.ended_at, env].nonzero()[-int(score.stats["length"]) :, 0]
            episodes.append(self._episode(map_tensors(itemgetter((times, env)), columns), seed))
        self.storage.update_episodes(episodes)

    def _episode(self, steps: dict[str, Any], seed: int) -> Any:
        step, terminated, truncated = steps["step"], steps["terminated"].numpy(), steps["truncated"].numpy()
        truncated[-1] |= not terminated[-1]  # it was cut at --max_steps
        obs = {name: torch.cat([part, steps["next_obs"][name][-1:]]) for name, part in step.obs.items()}
        mask = step.action_mask  # Minari has an info for each observation, so the final one allows everything
        return self.minari.data_collector.EpisodeBuffer(
            seed=seed if self.has_seeds else None,
            observations=self.observations.unflatten({name: part.numpy() for name, part in obs.items()}),
            actions=self.actions.unflatten({name: part.numpy() for name, part in steps["action"].items()}),
            rewards=steps["reward"].numpy(),
            terminations=terminated,
            truncations=truncated,
            infos={} if mask is None else {KEY: np.concatenate([mask, torch.ones_like(mask[:1])]).astype(np.int8)},
        )


def _dataset_id(folder: Path) -> str:
    """Under Minari's own folder, a dataset is found only if its id is its path there."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    folder = folder.resolve()
    if not folder.is_relative_to(root):
        name = re.sub(r"[^\w-]+", "_", folder.name) or "recorded"
        return name if re.search(r".-v\d+$", name) else f"{name}-v0"
    if not DATASET_ID.fullmatch(dataset_id := folder.relative_to(root).as_posix()):
        raise BadInput(
            f"--record: Minari would not list {dataset_id!r}. In its folder, use a name like cartpole/mine-v0."
        )
    return dataset_id


def _env_spec(maker: EnvMaker) -> EnvSpec | None:
    """Return what lets Minari make the env again, if a Gymnasium id and its arguments are all that it takes."""
    if maker.wrappers or (spec := gym.registry.get(str(maker.env))) is None:
        return None
    if any(map(callable, vars(spec).values())):  # an id that was registered with a class cannot be written as JSON
        return None
    if any(blanked_keys(shareable([spec.kwargs, maker.kwargs]))):  # a dataset is made to be shared
        return None
    kwargs = dict(maker.kwargs)
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit)
