"""`data.whole_episodes`: steps are held until their episode ends, and then wait in a queue for an epoch."""

import math
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_ppo.batch import Batch, Segment, Step, Tensors, concat, map_tensors
from lit_ppo.data.roller import Roller
from lit_ppo.data.targets import Targets
from lit_ppo.errors import TrainingError
from lit_ppo.plain import plain

STRIDE = 16  # the most steps between looks at whether enough episodes have ended


class Held(NamedTuple):
    """[N] steps of all envs, in the order in which they were taken."""

    step: Step
    extras: Tensors  # with the log-prob under the policy that acted
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    env: Tensor


class EpisodeQueue:
    """Each epoch, `roll` and then `exchange`. Ranks roll for different lengths, so nothing here may gather.

    Args:
        size: The steps that an epoch takes.
        longest: The length at which an unfinished episode is an error.
    """

    def __init__(self, targets: Targets, size: int, longest: int) -> None:
        self.targets, self.size, self.longest = targets, size, longest
        self.held: Held | None = None
        self.ready: Batch | None = None  # [N, 1]: episode after episode, in the order in which they ended

    def roll(self, roller: Roller, **kwargs: Any) -> Segment:
        """Until enough episodes have ended to fill an epoch, and for at least one step."""
        missing = self.size - (0 if self.ready is None else len(self.ready.share))
        episodes, lengths = roller.episodes, roller.episodes.running[1]
        segments: list[Segment] = []
        while missing > 0 or not segments:
            seen = len(episodes.kept)
            segments.append(roller.roll(min(max(math.ceil(missing / len(lengths)), 1), STRIDE), **kwargs))
            missing -= sum(episode.length for episode in episodes.kept[seen:])
            if lengths.max() > self.longest:
                raise TrainingError(
                    f"An episode of env {lengths.argmax()} has not ended after {self.longest:,} steps, the most that "
                    "data.whole_episodes holds. Give the env a time limit, or turn data.whole_episodes off."
                )
        ends = {"start_memory": None, "final_step": None, "final_memory": None}
        joined = concat([segment._replace(**ends) for segment in segments])  # type: ignore[arg-type]
        return joined._replace(
            start_memory=segments[0].start_memory,
            final_step=segments[-1].final_step,
            final_memory=segments[-1].final_memory,
        )

    def exchange(self, segment: Segment) -> Batch:
        """Take in the segment, and give out the [size, 1] steps that have waited longest."""
        steps = concat([self.held, self._active_steps(segment)])
        finished, unfinished = _by_episode(steps.env, steps.terminated | steps.truncated)
        self.held = map_tensors(itemgetter(unfinished), steps)
        episodes = map_tensors(lambda tensor: tensor[finished, None], steps)
        ready = concat([self.ready, self._with_targets(episodes, segment) if len(finished) else None])
        self.ready = map_tensors(lambda tensor: tensor[self.size :].clone(), ready)
        return map_tensors(itemgetter(slice(self.size)), ready)

    def _active_steps(self, segment: Segment) -> Held:
        extras = segment.extras | {"log_prob": self.targets.evaluate(segment)[0]}  # now, before the policy changes
        env = torch.arange(segment.reward.shape[1], device=segment.reward.device).expand_as(segment.reward)
        steps = Held(segment.step, extras, segment.reward, segment.terminated, segment.truncated, env)
        return map_tensors(itemgetter(segment.step.active), steps)

    def _with_targets(self, episodes: Held, segment: Segment) -> Batch:
        """The episodes, end to end, are the segment of one env. It stops at an ending, so its final step is idle."""
        final_step, final_memory = map_tensors(itemgetter(slice(1)), (segment.final_step, segment.final_memory))
        fields = {key: value for key, value in episodes._asdict().items() if key != "env"}
        one_env = segment._replace(**fields, final_step=final_step, final_memory=final_memory)
        return self.targets.estimate(one_env)._replace(log_prob=episodes.extras["log_prob"])

    def state_dict(self) -> dict[str, Any]:
        return plain({"held": self.held, "ready": self.ready})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        held, ready = map_tensors(lambda tensor: tensor.to(self.targets.policy.device), (state["held"], state["ready"]))
        self.held = held and Held(Step(*held[0]), *held[1:])
        self.ready = ready and Batch(Step(*ready[0]), *ready[1:])


def _by_episode(env: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of finished episodes, one episode after another in the order of their ends; and the other rows."""
    ends: dict[int, int] = {}  # for each env, the row at which the episode that is being walked back through ends
    end_of = []
    for row, owner, is_end in reversed(list(zip(range(len(env)), env.tolist(), ended.tolist(), strict=True))):
        if is_end:
            ends[owner] = row
        end_of.append(ends.get(owner, len(env)))
    end, rows = torch.tensor(end_of[::-1], dtype=torch.long).sort(stable=True)
    return rows[end < len(env)].to(env.device), rows[end == len(env)].to(env.device)
