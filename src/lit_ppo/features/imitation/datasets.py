"""Reading a Minari dataset as episodes in the policy's own layout."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem, itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium import Space

from lit_ppo import BadInput
from lit_ppo.toolkit import (
    BYTES_PER_STEP,
    MASK_KEY,
    WORDS_KEY,
    Arrays,
    Layout,
    MaskLayout,
    Spec,
    bytes_per_step,
    check_replay_fits,
    count_words,
    differences,
    file_path,
    is_text,
    leaf_spaces,
    map_tensors,
    one_line,
    require,
    shape_of,
)

if TYPE_CHECKING:
    from minari import EpisodeData


class Episode(NamedTuple):
    """N steps, and their N + 1 observations, including the final one."""

    obs: Arrays
    action: Arrays
    action_mask: np.ndarray | None  # [N, choices]
    reward: np.ndarray
    terminated: bool


def read_episodes(setting: str, name: str, spec: Spec, masks: MaskLayout | None) -> list[Episode]:
    """Read the dataset with this folder or id. Refuse it unless its spaces are those of `spec`.

    Without `masks`, its actions are neither read nor checked.
    """
    require("minari", "minari", "h5py")
    import minari

    key = f"{setting} {name!r}"
    folder = file_path(setting, name)
    try:
        inner = folder / "data" if (folder / "data").is_dir() else folder
        dataset = minari.MinariDataset(inner) if folder.is_dir() else minari.load_dataset(name)
        observations, actions = Layout(dataset.observation_space, "obs"), Layout(dataset.action_space, "action")
        texts = _texts(dataset.observation_space, spec)
        spaces = {"observation": (observations.leaves | {path: spec.leaves[path] for path in texts}, spec.leaves)}
        if masks is not None:
            spaces["action"] = (actions.leaves, Layout(spec.action, "action").leaves)
        for kind, (given, env) in spaces.items():
            if difference := next(differences(given, env, "data.env"), None):
                raise BadInput(f"its {kind} {difference}")
        check_replay_fits("Its number of steps", dataset.total_steps, bytes_per_step(spec) - BYTES_PER_STEP)
        episodes = []
        for data in (episode for episode in dataset if np.size(episode.rewards)):
            episodes.append(episode := _read_episode(data, observations, actions, masks))
            for path, keys in texts.items():
                (slots,), lines = shape_of(spec.leaves[path]), reduce(getitem, keys, data.observations)
                episode.obs[path] = np.stack([count_words(line, slots) for line in lines])
    except FileNotFoundError as error:
        raise BadInput(
            f"{key} is neither a folder nor a dataset on this machine. `minari download ID` fetches a public one."
        ) from error
    except BadInput as error:
        raise BadInput(f"{key}: {error}") from error
    except Exception as error:  # Minari checks little, so a damaged file can raise anything
        raise BadInput(f"{key} cannot be read as a Minari dataset ({one_line(error)}).") from error
    if not episodes:
        raise BadInput(f"{key} has no steps.")
    return episodes


def _texts(space: Space, spec: Spec) -> dict[str, tuple]:
    """Return the keys of each text in the dataset that the policy sees, by the path of its counts."""
    paths = {"/".join([*map(str, keys), WORDS_KEY]): keys for keys, leaf in leaf_spaces(space) if is_text(leaf)}
    return {path: keys for path, keys in paths.items() if path in spec.leaves}


def _one_a_step(data: "EpisodeData", column: str, steps: int | None = None) -> np.ndarray:
    """Return an episode's rewards or flags as [N], without any axes of size 1."""
    given = np.asarray(getattr(data, column))
    values = np.atleast_1d(given.squeeze())
    if given.dtype.kind not in "biuf" or values.ndim > 1 or steps not in (None, len(values)):
        raise BadInput(
            f"episode {data.id} must have one number for each step in its {column}, but they are {given.dtype} of "
            f"shape {given.shape}."
        )
    return values


def _flattened(data: "EpisodeData", column: str, layout: Layout, rows: int, steps: int) -> Arrays:
    try:
        return layout.flatten_one(getattr(data, column), batch=(rows,))
    except BadInput as error:
        raise BadInput(
            f"episode {data.id} has {steps:,} rewards, so it needs {rows:,} {column}, but {error}"
        ) from error


def _read_episode(data: "EpisodeData", observations: Layout, actions: Layout, masks: MaskLayout | None) -> Episode:
    reward = _one_a_step(data, "rewards").astype(float)
    steps = len(reward)
    obs = _flattened(data, "observations", observations, steps + 1, steps)
    action = {} if masks is None else _flattened(data, "actions", actions, steps, steps)
    terminated = bool(_one_a_step(data, "terminations", steps)[-1])
    if terminated:  # the critic never sees the final observation, which may lie outside its space
        obs = {name: np.concatenate([part[:-1], part[-2:-1]]) for name, part in obs.items()}
    for name, part in (obs | action | {"reward": reward}).items():
        if not np.isfinite(part).all():
            raise BadInput(f"in episode {data.id}, {name!r} holds NaN or inf.")
    if problem := observations.find_out_of_range(obs) or (action and actions.find_out_of_range(action)):
        raise BadInput(f"at step {problem[0]} of episode {data.id}, {problem[1]}.")

    given = [
        {MASK_KEY: given[MASK_KEY]} if isinstance(given, Mapping) and MASK_KEY in given else {}
        for given in (data.observations, data.infos)
    ]
    mask = None
    if masks is not None and masks.applies and any(given):
        mask = np.array([masks.find(*map_tensors(itemgetter(t), given, np.ndarray)) for t in range(steps)])
    return Episode(obs, action, mask, reward, terminated)
