"""The data side of self-imitation (Oh et al. 2018): finished episodes go into a replay, and batches come out."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from lit_ppo import Batch, BatchSource, ReplayBatch, RunningMoments, Segment, Step
from lit_ppo.features.imitation.buffer import Columns, PrioritizedReplay
from lit_ppo.toolkit import (
    OUTLIER_STDS,
    ActorCritic,
    EpisodeAssembler,
    Plan,
    ReplayConfig,
    Row,
    accumulate,
    as_tensors,
    differs,
    discounted_returns,
    gather,
    index_tensors,
    map_tensors,
    rank,
    truncation_bootstrap_value,
    within_limit,
)

log = logging.getLogger(__name__)

PATIENCE = 100_000  # warn if no episode enters a replay for this many env steps


class LargestReturn:
    """The largest absolute return so far, other than wild ones. It starts again if the rewards' scale falls."""

    def __init__(self, value: float = 0.0) -> None:
        self.value = value
        self.statistics = RunningMoments()  # of the peaks, each with both signs

    def observe(self, peaks: Tensor) -> None:
        """Add each new episode's largest absolute return."""
        peaks = peaks[peaks > 0]
        before = self.statistics.std.item()
        self.statistics.observe(torch.cat([peaks, -peaks]))
        if OUTLIER_STDS * self.statistics.std < before:
            self.value = 0.0
        usual = peaks[self.statistics.clip(peaks) == peaks]
        self.value = max([self.value, *usual.tolist()])


class SILBuffer(BatchSource):
    """Holds one rank's replay buffer, and the unfinished episodes that may still enter it, in the host's memory.

    An episode that exceeds one of the plan's limits is not stored, and a replay saved for another task is not loaded.

    A row of the replay is one step, with the memory that was recorded before it. If the memory's state is large, a row
    is up to `row_length` consecutive steps, with the memory before the first (R2D2, Kapturowski et al. 2019).
    """

    is_large = True
    min_advantage = 0.0  # see `ReplayBatch.min_advantage`
    keeps_episodes_apart = False  # whether each episode starts a chunk. Lying end to end, they need less padding
    reductions = MappingProxyType({"sil/stored_steps": sum, "sil/stored_episodes": sum, "sil/best_return": max})

    def __init__(self, config: ReplayConfig, run_plan: Plan) -> None:
        super().__init__()
        self.config = config
        self.plan = run_plan
        self.max_batches = config.updates
        self.limits = run_plan.limits
        self.settings = {**run_plan.task, **{f"limit on {key}": limit for key, limit in self.limits.items()}}
        self.patience = min(run_plan.total_steps / 4, PATIENCE)
        self.row_length = 1
        self.replay = PrioritizedReplay(config.capacity, config.alpha, config.beta)
        self.largest_return = LargestReturn()
        self._has_seen_positive = False
        self._admitted = False  # whether an episode was stored since the last `update`
        self._last_admitted_at: float | None = None  # in env steps
        self.drop_unfinished()

    def setup(self) -> None:
        self.targets = self.plan.targets_for(self.policy)
        self._float64 = [name for name, leaf in self.policy.spec.env_spec.leaves.items() if leaf.dtype in ("f8", "u8")]
        if self.policy.has_large_memory:
            config = self.config
            self.row_length = min(self.targets.chunk_length, config.batch_size, config.capacity)
            self.replay = PrioritizedReplay(math.ceil(config.capacity / self.row_length), config.alpha, config.beta)

    def drop_unfinished(self) -> None:
        # Hold only an episode's last `capacity` steps. Earlier ones would be overwritten at once, and no later step's
        # return depends on them.
        self._assembler = EpisodeAssembler(longest=self.config.capacity)
        self._so_far = torch.zeros(3 + len(self.limits), 1, dtype=torch.float64)  # each stream's sums in `_totals`

    def add(self, segment: Segment) -> None:
        """Store the episodes that end in `segment`."""
        self._team = segment.step.team
        reward = self.targets.unscaled_reward(segment.reward)
        bootstrap = self._bootstrap(segment, reward)
        steps: Columns = {"columns": self._columns(segment), "reward": reward, "bootstrap": bootstrap}
        steps = map_tensors(Tensor.cpu, steps | {"ended": segment.ended})
        columns = steps["columns"]
        for name in self._float64:  # a device may have rounded them, and the run may resume on one that does not
            columns["obs"][name] = columns["obs"][name].double()
        filler = map_tensors(lambda column: column[0, :1].clone(), columns) | {"returns": torch.zeros(1)}
        self._placeholder = self._cut(filler | {"score": torch.zeros(1)}, torch.ones(1, dtype=torch.bool))

        steps["score"], steps["admitted"] = self._totals(segment)
        steps = self._assembler.add(steps, segment.step.active.cpu(), steps["ended"])
        steps = index_tensors(steps, steps["admitted"][steps["ended"]][_episode_of(steps["ended"])])
        if len(steps["ended"]):
            self._admitted = True
            self._store(self._cut(self._finish(steps, _episode_of(steps["ended"])), steps["ended"]))

    def batches(self, rollout: Batch | None, generator: torch.Generator) -> Iterator[ReplayBatch]:
        """Yield the replay batches. Each is drawn after the one before was trained on, with the new priorities."""
        is_full = len(self.replay) == self.replay.capacity  # with padding, that may be at fewer steps than `min_size`
        is_ready = is_full or self._stored_steps() >= max(self.config.min_size, 1)
        updates = self.config.updates if is_ready else 0
        most_updates, largest_return = map(max, zip(*gather((updates, self.largest_return.value)), strict=True))
        for update in range(most_updates):
            if update < updates:
                steps, slots, weight = self.replay.sample(self.config.batch_size // self.row_length, generator)
            else:  # the other ranks wait for this one's gradient, so it contributes zeros
                steps, slots, weight = self._placeholder, None, torch.zeros(1)
            yield self._batch(steps, slots, weight, largest_return)

    def update(self, stats: Mapping[str, float]) -> None:
        """Warn once if no rank has admitted anything for a long time."""
        env_steps = stats["env_steps"]
        if any(gather(self._admitted)) or self._last_admitted_at is None:
            self._admitted = False
            self._last_admitted_at = env_steps
        elif (waited := env_steps - self._last_admitted_at) >= self.patience and rank() == 0:
            self.patience = math.inf
            rule = {"auto": " and earned a reward", "positive": " and had a positive reward"}.get(self.config.admit, "")
            limit = f" within the limit on {' and '.join(self.limits)}" if self.limits else ""
            replay = f"the replay of {self._team}" if self._team else "the replay"
            log.warning(
                f"Nothing has entered {replay} for {waited:,} steps, so there is nothing new to imitate. It takes only "
                f"episodes that have ended{limit}{rule}."
            )

    def metrics(self) -> Row:
        scores = self.replay.steps.get("score", torch.zeros(0))
        scores = scores[scores > -math.inf]
        best = scores.max().item() if len(scores) else None
        return {"sil/stored_steps": self._stored_steps(), "sil/stored_episodes": len(scores), "sil/best_return": best}

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "task": self.settings,
            "replay": self.replay.state_dict(),
            "largest": self.largest_return.value,
            "peaks": self.largest_return.statistics.state_dict(),
            "held": self._assembler.held,
            "so_far": self._so_far,
            "row_length": self.row_length,
            "has_seen_positive": self._has_seen_positive,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        saved = state["task"]
        if changed := [key for key in self.settings | saved if differs(saved.get(key), self.settings.get(key))]:
            log.warning(f"The replay starts empty: its returns were earned under another {' and '.join(changed)}.")
        elif (length := state["row_length"]) != self.row_length:
            log.warning(f"The replay starts empty: it holds chunks of {length} steps, not of {self.row_length}.")
        else:
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        self.replay.load_state_dict(state["replay"])
        self._has_seen_positive = state["has_seen_positive"]
        self.largest_return = LargestReturn(state["largest"])
        self.largest_return.statistics.load_state_dict(state["peaks"])
        self._assembler = EpisodeAssembler(self.config.capacity, held=map_tensors(Tensor.cpu, state["held"]))
        self._so_far = state["so_far"].cpu()

    def _bootstrap(self, segment: Segment, reward: Tensor) -> Tensor:
        """Return what to add to the last reward on truncation: gamma * V(final observation), in raw units."""
        value = truncation_bootstrap_value(self.policy, segment, self.targets.value_batch_size)[..., 0]
        value = value * self.policy.reward_normalizer.std
        bootstrap = self.targets.gamma * value
        # At an unseen end the value is that of the last step itself, and so takes the place of its reward too.
        return bootstrap if segment.unseen_end is None else torch.where(segment.unseen_end, value - reward, bootstrap)

    def _columns(self, segment: Segment) -> Columns:
        """Return what is stored of each step. It has a mask even if the env gave none, since a later step may."""
        step, choices = segment.step, self.policy.masks.size
        mask = step.with_mask(choices).action_mask if choices else None
        memory = None if self.policy.has_large_memory else segment.extras.get("memory")
        return {"obs": step.obs, "first": step.first, "action_mask": mask, "memory": memory, "action": segment.sample}

    def _finish(self, steps: Columns, episode: Tensor) -> Columns:
        """Return what is stored of the [N] steps of finished episodes. `episode` is each step's episode index."""
        discount = self.targets.gamma * (~steps["ended"]).double()
        earned, bootstrap = (discounted_returns(steps[name].double(), discount) for name in ("reward", "bootstrap"))
        # Leave the bootstrap out of the scale: before any reward is found, it is only the critic's noise.
        peaks = earned.new_zeros(int(episode[-1]) + 1).scatter_reduce(0, episode, earned.abs(), "amax")
        self.largest_return.observe(peaks)
        score = torch.where(steps["ended"], steps["score"], -math.inf)  # only an episode's last step has it
        return steps["columns"] | {"returns": (earned + bootstrap).float(), "score": score}

    def _cut(self, steps: Columns, ended: Tensor) -> Columns:
        """Turn the [N] steps of finished episodes into rows."""
        if (blank := self.policy.blank_memory(1)) is None or not self.policy.has_large_memory:
            return steps
        # A long episode's first steps may have been dropped, so mark the starts again, or its memory would not reset.
        first = torch.cat([ended.new_ones(1), ended[:-1]])
        time = torch.arange(len(ended))
        counted_from = (time * first).cummax(0).values if self.keeps_episodes_apart else 0
        starts = time[(time - counted_from) % self.row_length == 0]
        stops = torch.cat([starts[1:], time[-1:] + 1])[:, None]
        index = starts[:, None] + torch.arange(self.row_length)
        rows = index_tensors(steps | {"first": first}, index.minimum(stops - 1))
        active = index < stops

        memory = torch.zeros(len(starts), *blank.shape[1:])
        later = (~first[starts]).nonzero()[:, 0].tolist()  # an episode's first step needs no memory, and keeps zeros
        step = Step(steps["obs"], first, torch.ones_like(first), None, self._team)
        stream = as_tensors(map_tensors(lambda part: part[:, None], step), self.policy.device)
        for row, state in zip(later, self.policy.memory_at(stream, blank, starts[later].tolist()), strict=True):
            memory[row] = state[0].cpu()
        return rows | {"memory": memory, "active": active, "score": rows["score"].where(active, -torch.inf)}

    def _stored_steps(self) -> int:
        rows = self.replay.steps
        return int(rows["active"].sum()) if "active" in rows else len(self.replay)

    def _store(self, steps: Columns) -> None:
        self.replay.add(steps)

    def _totals(self, segment: Segment) -> tuple[Tensor, Tensor]:
        """Return each step's raw episode return so far, and whether the episode would be admitted if it ended there.

        An episode that began before the replay did has no known totals, so its return is -inf and it exceeds any limit.
        """
        reward, first = segment.reward.cpu().double(), segment.step.first.cpu()
        terms = torch.stack([reward, reward > 0, first, *(segment.infos[key].cpu() for key in self.limits)], dim=1)
        totals = accumulate(terms, (~first).double()[:, None], self._so_far)
        self._so_far = totals[-1].clone()
        score, positives, starts, *limited = totals.unbind(1)
        admitted = (positives > 0) | (self.config.admit in ("all", "ranked"))
        self._has_seen_positive |= bool((reward > 0).any())
        if self.config.admit == "auto" and not self._has_seen_positive:  # the task may have none
            admitted |= score < 0
        for total, limit in zip(limited, self.limits.values(), strict=True):
            admitted &= (starts > 0) & within_limit(total, limit)
        return torch.where(starts > 0, score, -math.inf).float(), admitted

    def _batch(self, rows: Columns, slots: Tensor | None, weight: Tensor, largest_return: float) -> ReplayBatch:
        """Turn M rows into [L, M] steps."""
        if self.policy.device.type != "cpu":
            rows, weight = as_tensors((rows, weight), self.policy.device)
        if self.policy.has_large_memory:
            steps: Columns = map_tensors(lambda part: part.transpose(0, 1).contiguous(), rows | {"memory": None})
        else:
            steps = index_tensors(rows | {"active": torch.ones_like(rows["first"])}, None)
        active = steps["active"] & (slots is not None)
        returns, scale = in_critic_units(self.policy, steps["returns"], largest_return)
        return ReplayBatch(
            step=Step(steps["obs"], steps["first"], active, steps["action_mask"], self._team),
            memory=rows["memory"],
            action=steps["action"],
            returns=returns,
            weight=weight.expand_as(returns),
            set_priorities=partial(self._prioritize, slots, active),
            is_full=len(weight) == self.config.batch_size // self.row_length,
            scale=scale,
            min_advantage=self.min_advantage,
        )

    def _prioritize(self, slots: Tensor | None, active: Tensor, priorities: Tensor) -> None:
        if slots is not None:
            # A NaN is in the loss too, and stops all ranks at the epoch's end with the term's name.
            of_rows = (priorities.detach().reshape(active.shape) * active).sum(0) / active.sum(0)
            self.replay.update_priorities(slots, of_rows.nan_to_num())


def in_critic_units(policy: ActorCritic, returns: Tensor, largest_return: float) -> tuple[Tensor, Tensor]:
    """Convert raw returns and their scale to the critic's current units. Before any reward, the scale is infinite."""
    reward_unit = policy.reward_normalizer.std
    normalizer = policy.value_normalizer
    return normalizer(returns / reward_unit), (largest_return or math.inf) / (reward_unit * normalizer.std)


def _episode_of(ended: Tensor) -> Tensor:
    return ended.cumsum(0) - ended.long()
