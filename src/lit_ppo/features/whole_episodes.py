"""`data.whole_episodes`: steps are held until their episode ends, and then wait in a queue for an epoch."""

import math
from functools import partial
from typing import Any

import torch

from lit_ppo import Batch, RolloutSource, Segment, Step
from lit_ppo.toolkit import (
    Act,
    EpisodeAssembler,
    Plan,
    SignalTargets,
    Tensors,
    TrainingError,
    as_tensors,
    collect_from,
    concat,
    evaluate,
    index_tensors,
    map_tensors,
    to_serializable,
)

CHECK_EVERY = 16  # the most steps between checks of whether enough episodes have ended
BOUNDARY_FIELDS = ("start_memory", "final_step", "final_memory")  # the fields of a segment that have no time dimension
STEP_FIELDS = [name for name in Segment._fields if name not in (*BOUNDARY_FIELDS, "ended_obs")]


class WholeEpisodes(RolloutSource):
    """Wraps another rollout source, so that only finished episodes are trained on.

    Ranks collect different numbers of steps, so nothing here may use a collective.
    """

    def __init__(self, source: RolloutSource, run_plan: Plan) -> None:
        super().__init__()
        self._collect = partial(collect_from, source)  # not the source itself, which is saved on its own
        self._select = source.select
        self.plan = run_plan
        self.size = run_plan.rollout_steps * run_plan.num_envs  # the steps that an epoch trains on
        self.assembler = EpisodeAssembler()
        self._used_steps = 0
        # The queue: for each actor-critic, [N steps, its agents] of episodes in the order in which they ended.
        self.ready: dict[str, Batch] | None = None
        self.memory: Tensors = {}  # the state before the queue's first step, for a large memory

    @property
    def env_steps(self) -> int:
        return self._used_steps

    def collect(self, actor: Act, steps: int) -> list[Segment]:
        """Return the episodes that have just ended, end to end, as the segment of one env."""
        segment = self._roll(actor)
        # Record the log-probabilities now, since the policy may change before these episodes end.
        parts = self.policy.split({"": segment})
        size = self.plan.targets_for(self.policy).value_batch_size
        log_probs = {
            team: evaluate(policy, parts[team], size, self.plan.chunk_length).log_prob
            for team, policy in self.policy.actor_critics.items()
        }
        segment = segment._replace(extras=segment.extras | {"log_prob": self.policy.join(log_probs)})
        fields = {name: getattr(segment, name) for name in STEP_FIELDS}
        episodes = self.assembler.add(fields, segment.step.active, segment.ended)
        self._used_steps += self.size
        self._new_steps = len(episodes["reward"])
        if not self._new_steps:  # every rank must still give a segment, so give one inactive step
            episodes = map_tensors(lambda part: part[0, :1], fields)
            episodes["step"] = episodes["step"]._replace(active=torch.zeros_like(segment.ended[0, :1]))
        boundary = index_tensors({name: getattr(segment, name) for name in BOUNDARY_FIELDS}, slice(1))
        return [segment._replace(**map_tensors(lambda part: part[:, None], episodes), **boundary)]

    def select(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        """Queue the new episodes, and take the `size` env steps that have waited longest."""
        if self.policy.has_large_memory:  # the queue is cut into other chunks than the new episodes were
            rollouts = {name: rollout._replace(memory=None) for name, rollout in rollouts.items()}
        rollouts = index_tensors(rollouts, slice(self._new_steps))
        queued = self.ready or {}
        for name, waiting in queued.items():  # after a resume, the plug-ins may ask for other columns
            if missing := rollouts[name].extras.keys() - waiting.extras.keys():
                raise TrainingError(f"The queue of data.whole_episodes was saved without the column {missing.pop()!r}.")
            queued[name] = waiting._replace(extras={key: waiting.extras[key] for key in rollouts[name].extras})
        ready: dict[str, Batch] = concat([self.ready, rollouts])
        self.ready = map_tensors(lambda tensor: tensor[self.size :].clone(), ready)
        taken = index_tensors(ready, slice(self.size))
        if self.policy.has_large_memory:
            taken = {name: self._with_memory(name, rollout) for name, rollout in taken.items()}
        return self._select(taken)

    def _with_memory(self, name: str, rollout: Batch) -> Batch:
        """Compute the memory from before each chunk, and keep that after the last for the next epoch."""
        policy = self.policy.actor_critics[name]
        steps, streams = rollout.loss_weight.shape
        start = self.memory.get(name, policy.blank_memory(streams))
        assert start is not None
        times = [*range(0, steps, self.plan.chunk_length), steps]
        *starts, self.memory[name] = policy.memory_at(rollout.step, start, times)
        return rollout._replace(memory=torch.stack(starts), memory_every=self.plan.chunk_length)

    def _roll(self, actor: Act) -> Segment:
        """Collect until enough episodes have ended to fill an epoch, and for at least one step."""
        missing = self.size - (0 if self.ready is None else len(next(iter(self.ready.values())).loss_weight))
        episodes = self.roller.episodes
        lengths = episodes.running[1]
        segments: list[Segment] = []
        while missing > 0 or not segments:
            seen = len(episodes.kept)
            steps = min(max(math.ceil(missing / len(lengths)), 1), CHECK_EVERY)
            segments += map(_with_unseen_end, self._collect(actor, steps))
            missing -= sum(episode.length for episode in episodes.kept[seen:])
            if lengths.max() > (longest := self.plan.longest_episode):
                raise TrainingError(
                    f"An episode of env {lengths.argmax()} has not ended after {longest:,} steps, the most that "
                    "data.whole_episodes holds. Give the env a time limit, or turn data.whole_episodes off."
                )
        joined = concat([segment._replace(**dict.fromkeys(BOUNDARY_FIELDS)) for segment in segments])  # type: ignore[arg-type]
        last = segments[-1]
        return joined._replace(
            start_memory=segments[0].start_memory, final_step=last.final_step, final_memory=last.final_memory
        )

    def drop_unfinished(self) -> None:
        self.assembler = EpisodeAssembler()

    def get_extra_state(self) -> dict[str, Any]:
        return to_serializable({"held": self.assembler.held, "ready": self.ready, "memory": self.memory})

    def set_extra_state(self, state: dict[str, Any]) -> None:
        held, ready = as_tensors((state["held"], state["ready"]), self.policy.device)
        self.memory = as_tensors(dict(state["memory"]), self.policy.device)
        if held:
            steps = held["steps"]
            steps["step"] = Step(*steps["step"])
            zeros = torch.zeros_like(steps["reward"])
            steps["infos"] = {key: steps["infos"].get(key, zeros) for key in self.roller.info_keys}
        self.assembler = EpisodeAssembler(held=held)
        self.ready = ready and {name: _batch(*saved) for name, saved in ready.items()}


def _with_unseen_end(segment: Segment) -> Segment:
    """Give every segment that field, so that they can be joined."""
    return segment._replace(unseen_end=torch.zeros_like(segment.ended)) if segment.unseen_end is None else segment


def _batch(step: list, *fields: Any) -> Batch:
    batch = Batch(Step(*step), *fields)
    return batch._replace(signals={name: SignalTargets(*head) for name, head in batch.signals.items()})
