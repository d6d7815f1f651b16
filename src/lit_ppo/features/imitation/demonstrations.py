"""`data.demonstrations`: self-imitation of recorded episodes (SILfD, Pshikhachev et al. 2022)."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor

from lit_ppo import BadInput, Batch, BatchSource, ReplayBatch, Step
from lit_ppo.features.imitation.datasets import Episode, read_episodes
from lit_ppo.features.imitation.sil_buffer import LargestReturn, in_critic_units
from lit_ppo.toolkit import (
    Arrays,
    Layout,
    Plan,
    ReplayConfig,
    Spec,
    Tensors,
    as_tensors,
    choices_by_path,
    choices_of,
    concat,
    discounted_returns,
    evaluating,
    index_tensors,
    map_tensors,
    to_vectors,
    value_of,
)

KEY = "data.demonstrations"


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
        episodes = [*map(self._rows_of, read_episodes(KEY, self.dataset, self.policy.spec, self.policy.masks))]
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
        reward = self.targets.unscaled_reward(reward)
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
