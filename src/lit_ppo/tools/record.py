"""`test --record`: writing the episodes that were played as a Minari dataset."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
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
from lit_ppo.envs.spaces.masks import MASK_KEY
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
def recording(
    folder: Path, maker: EnvMaker, envs: VectorEnv
) -> Iterator[Callable[[range, list[Score], list[Segment]], None]]:
    """Yield what takes each batch of episodes from `play_episodes`. The dataset is moved into place once whole."""
    import minari

    def add_episodes(seeds: range, scores: list[Score], segments: list[Segment]) -> None:
        columns = concat([{name: getattr(segment, name) for name in FIELDS} for segment in segments])
        episodes = []
        for env, (seed, score) in enumerate(zip(seeds, scores, strict=True)):
            times = columns["step"].active[: score.ended_at, env].nonzero()[-int(score.stats["length"]) :, 0]
            fields = _episode(map_tensors(itemgetter((times, env)), columns), observations, actions)
            episodes.append(minari.data_collector.EpisodeBuffer(seed=seed if has_seeds else None, **fields))
        storage.update_episodes(episodes)

    dataset_id = _dataset_id(folder)
    has_seeds = abilities_of(envs).seeds_each_env
    observations, actions = Layout(envs.single_observation_space, "obs"), Layout(envs.single_action_space, "action")
    folder.mkdir(parents=True, exist_ok=True)
    # Minari's storage cannot size a dataset at a relative path.
    with TemporaryDirectory(prefix=PARTIAL, dir=folder.absolute()) as partial:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            Path(partial, "data"), observations.space, actions.space, _env_spec(maker), jpeg_encoding=False
        )
        storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": minari.__version__,
                "algorithm_name": "lit_ppo",
                "description": f"Episodes of {shareable(to_serializable(maker.env))}, played by a lit_ppo policy.",
            }
        )
        yield add_episodes
        Path(partial, "data").rename(folder / "data")
    namespace = dataset_id.rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)


def _episode(steps: dict[str, Any], observations: Layout, actions: Layout) -> dict[str, Any]:
    """Return the fields of Minari's `EpisodeBuffer`."""
    step, terminated, truncated = steps["step"], steps["terminated"].numpy(), steps["truncated"].numpy()
    truncated[-1] |= not terminated[-1]  # it was cut at --max_steps
    obs = {name: torch.cat([part, steps["next_obs"][name][-1:]]) for name, part in step.obs.items()}
    mask = step.action_mask  # Minari has an info for each observation, so the final one allows everything
    return {
        "observations": observations.unflatten(obs),
        "actions": actions.unflatten(steps["action"]),
        "rewards": steps["reward"].numpy(),
        "terminations": terminated,
        "truncations": truncated,
        "infos": {} if mask is None else {MASK_KEY: np.concatenate([mask, torch.ones_like(mask[:1])]).astype(np.int8)},
    }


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
    spec = gym.registry.get(str(maker.env))
    if maker.wrappers or spec is None or any(map(callable, vars(spec).values())):  # JSON cannot hold a class
        return None
    if any(blanked_keys(shareable([spec.kwargs, maker.kwargs]))):  # a dataset is made to be shared
        return None
    kwargs = dict(maker.kwargs)
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit)
