"""`data.demonstrations`: self-imitation of recorded episodes (SILfD, Pshikhachev et al. 2022)."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from lit_ppo import BadInput, Batch, BatchSource, ReplayBatch, Step
from lit_ppo.features.imitation.sil_buffer import LargestReturn, in_critic_units
from lit_ppo.toolkit import (
    BYTES_PER_STEP,
    MASK_KEY,
    WORDS_KEY,
    Arrays,
    Layout,
    MaskLayout,
    Plan,
    ReplayConfig,
    Spec,
    Tensors,
    as_tensors,
    bytes_per_step,
    check_replay_fits,
    choices_by_path,
    choices_of,
    concat,
    count_words,
    discounted_returns,
    evaluating,
    file_path,
    index_tensors,
    is_text,
    leaf_spaces,
    map_tensors,
    one_line,
    require,
    shape_of,
    to_vectors,
    value_of,
)

KEY = "data.demonstrations"
if TYPE_CHECKING:
    from minari import EpisodeData


class Episode(NamedTuple):
    """N steps, and their N + 1 observations, including the final one."""

    obs: Arrays
    action: Arrays
    action_mask: np.ndarray | None  # [N, choices]
    reward: np.ndarray
    terminated: bool


class Demonstrations(BatchSource):
    """Yields as many batches as the replay does, drawn uniformly from episodes that are never overwritten.

    A step stops counting once the critic's value reaches its return, so poor demonstrations do not cap the score.
    Memory and bootstrap values are recomputed at each epoch, so there is no state to save.

    Args:
        dataset: A Minari dataset's folder or id.
    """

    def __init__(self, dataset: str, config: ReplayConfig, run_plan: Plan) -> None:
        super().__init__()
        self.dataset = dataset
        self.batch_size = config.batch_size
        self.plan = run_plan
        self.max_batches = config.updates
        self.chunk_length = min(run_plan.chunk_length, config.batch_size)  # chunks let a memory learn from them

    def setup(self) -> None:
        if not isinstance(self.policy.spec, Spec):
            raise BadInput(f"{KEY} needs an env with one agent, as Minari's datasets have.")
        self.targets = self.plan.targets_for(self.policy)
        self._actions = Layout(self.policy.spec.action, "action").leaves
        # The episodes lie end to end in the host's memory. An inactive row after each has its final observation.
        episodes = [*map(self._rows_of, read_episodes(self.dataset, self.policy.spec, self.policy.masks))]
        self.rows = concat(episodes)
        index = torch.arange(len(self.rows["earned"]))
        self.rows["last"] = index + self.rows["steps_left"]
        self.rows["steps_before"] = index - (index * self.rows["step"].first).cummax(0).values
        self._drawn_from = index[self.rows["step"].active]
        self.largest_return = LargestReturn()
        self.largest_return.observe(torch.stack([episode["earned"].abs().max() for episode in episodes]))
        if not self.largest_return.value:
            raise BadInput(
                f"No episode of {KEY} {self.dataset!r} earned a reward, and a step is imitated only for the return "
                f"that followed it. Record the env's rewards with the episodes, or set {KEY} to null."
            )

    def batches(self, rollout: Batch | None, generator: torch.Generator) -> Iterator[ReplayBatch]:
        if not self.max_batches:
            return
        length = self.chunk_length
        shape = (self.max_batches, self.batch_size // length)
        # A chunk may begin before the step that is drawn, or an episode's first steps would be trained on less often.
        drawn = self._drawn_from[torch.randint(len(self._drawn_from), shape, generator=generator)]
        starts = drawn - torch.randint(length, shape, generator=generator)
        index = (starts[:, None] + torch.arange(length)[:, None]) % len(self.rows["earned"])  # [batches, L, M]
        with torch.no_grad(), evaluating(self.policy):
            memory, returns = self._memory_before(index[:, 0]), self._returns(index)
        returns, scale = in_critic_units(self.policy, returns, self.largest_return.value)
        for number, rows in enumerate(index):
            yield ReplayBatch(
                step=self._take("step", rows),
                memory=None if memory is None else memory[number],
                action=self._take("action", rows),
                returns=returns[number],
                weight=torch.ones_like(returns[number]),
                set_priorities=lambda priorities: None,
                scale=scale,
            )

    def get_extra_state(self) -> None:
        """Save nothing, since a resume reads the dataset again."""

    def set_extra_state(self, state: None) -> None:
        """There is nothing to restore."""

    def _returns(self, index: Tensor) -> Tensor:
        """Return the raw discounted returns. On truncation, they bootstrap from the final observation's value."""
        returns, is_truncated = self._take("earned", index), self.rows["is_truncated"][index]
        last, which = self.rows["last"][index][is_truncated].unique(return_inverse=True)
        if len(last):
            size = self.targets.value_batch_size
            value = value_of(self.policy, self._take("step", last), self._memory_before(last), size)[:, 0]
            discount = self.targets.gamma ** self._take("steps_left", index[is_truncated])
            is_truncated, which = as_tensors((is_truncated, which), returns.device)
            returns[is_truncated] += discount * value[which] * self.policy.reward_normalizer.std
        return returns

    def _memory_before(self, index: Tensor) -> Tensor | None:
        """Return the memory before each row, by running the policy from the start of the row's episode."""
        if (memory := self.policy.blank_memory(index.numel())) is None:
            return None
        for back in range(int(self.rows["steps_before"][index].max()), 0, -1):
            memory = self.policy.remember(self._take("step", (index.flatten() - back).clamp(min=0)), memory)
        return memory.unflatten(0, index.shape)

    def _take(self, column: str, index: Tensor) -> Any:
        return as_tensors(index_tensors(self.rows[column], index), self.policy.device)

    def _rows_of(self, episode: Episode) -> dict[str, Any]:
        parts: Any = as_tensors(episode, torch.device("cpu"))
        obs, action, mask, reward, _ = parts
        discrete = {name: leaf for name, leaf in self._actions.items() if choices_of(leaf)}
        if mask is not None and (to_vectors(choices_by_path(discrete), action).bool() & ~mask).any():
            raise BadInput(f"{KEY} {self.dataset!r} has an action that its own action mask forbids.")
        time = torch.arange(len(reward) + 1)
        reward = reward.sign() if self.targets.sign_rewards else reward
        earned = discounted_returns(reward, torch.full_like(reward, self.targets.gamma)).float()
        mask, sample, earned = map_tensors(
            lambda part: torch.cat([part, part[-1:]]), (mask, self._samples(episode.action), earned)
        )
        return {
            "step": Step(obs, time == 0, time < len(reward), mask).with_mask(self.policy.masks.size),
            "action": sample,
            "earned": earned,
            "steps_left": time.flip(0),
            "is_truncated": torch.full(time.shape, not episode.terminated),
        }

    def _samples(self, recorded: Arrays) -> Tensors:
        """Return the samples from which the heads would have made these [N, ...] actions."""
        clipped = {  # as an env does with what lies beyond its bounds
            name: recorded[name].clip(space.low, space.high).astype("f4")
            for name, space in self._actions.items()
            if isinstance(space, Box)
        }
        action: dict[str, Any] = as_tensors(recorded | clipped, self.policy.device)
        samples = {}
        for name, head in self.policy.heads.items():
            parts = action if action.keys() != self.policy.heads.keys() else {name: action[name]}
            given: Any = index_tensors(parts.get(name, parts), None)
            samples[name] = head.from_env(given)[0]
            again = head.to_env(samples[name])
            for path, part in (again if isinstance(again, dict) else {name: again}).items():
                tolerance = 0.01 * (1 + head.scaler.radius.max().item()) if head.scaler.is_box else 1e-3
                if not torch.allclose(part.float(), parts[path].float(), atol=tolerance):
                    raise BadInput(f"{KEY} needs {type(head).__name__} to define a from_env that undoes its to_env.")
        return map_tensors(Tensor.cpu, samples)


# Reading a Minari dataset as episodes in the policy's own layout


def read_episodes(name: str, spec: Spec, masks: MaskLayout) -> list[Episode]:
    """Read the dataset with this folder or id. Refuse it unless its spaces are those of `spec`."""
    require("minari", "minari", "h5py")
    import minari

    key = f"data.demonstrations {name!r}"
    folder = file_path("data.demonstrations", name)
    try:
        inner = folder / "data" if (folder / "data").is_dir() else folder
        dataset = minari.MinariDataset(inner) if folder.is_dir() else minari.load_dataset(name)
        observations, actions = Layout(dataset.observation_space, "obs"), Layout(dataset.action_space, "action")
        texts = _texts(dataset.observation_space, spec)
        for kind, given, env in (
            ("observation", observations.leaves | {path: spec.leaves[path] for path in texts}, spec.leaves),
            ("action", actions.leaves, Layout(spec.action, "action").leaves),
        ):
            if difference := next(_differences(given, env), None):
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


def _differences(given: Mapping[str, Space], env: Mapping[str, Space]) -> Iterator[str]:
    if given.keys() != env.keys():
        yield f"has the entries {', '.join(given)}, but that of data.env has {', '.join(env)}."
    for name, space in env.items():
        if given[name] != space:
            found, wanted = (" ".join(str(each).split()) for each in (given[name], space))
            bounds = ": the bounds differ" if isinstance(space, Box) and found == wanted else ""
            yield f"{name!r} is {found}, but that of data.env is {wanted}{bounds}."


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


def _read_episode(data: "EpisodeData", observations: Layout, actions: Layout, masks: MaskLayout) -> Episode:
    reward = _one_a_step(data, "rewards").astype(float)
    steps = len(reward)
    obs = _flattened(data, "observations", observations, steps + 1, steps)
    action = _flattened(data, "actions", actions, steps, steps)
    terminated = bool(_one_a_step(data, "terminations", steps)[-1])
    if terminated:  # the critic never sees the final observation, which may lie outside its space
        obs = {name: np.concatenate([part[:-1], part[-2:-1]]) for name, part in obs.items()}
    for name, part in (obs | action | {"reward": reward}).items():
        if not np.isfinite(part).all():
            raise BadInput(f"in episode {data.id}, {name!r} holds NaN or inf.")
    if problem := observations.find_out_of_range(obs) or actions.find_out_of_range(action):
        raise BadInput(f"at step {problem[0]} of episode {data.id}, {problem[1]}.")

    given = [
        {MASK_KEY: given[MASK_KEY]} if isinstance(given, Mapping) and MASK_KEY in given else {}
        for given in (data.observations, data.infos)
    ]
    mask = None
    if masks.applies and any(given):
        mask = np.array([masks.find(*map_tensors(itemgetter(t), given, np.ndarray)) for t in range(steps)])
    return Episode(obs, action, mask, reward, terminated)
