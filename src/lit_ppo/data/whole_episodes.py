"""`data.whole_episodes`: steps are held until their episode ends, and then wait in a queue for an epoch."""

import math
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_ppo.batch import Batch, Segment, Step, concat, map_tensors
from lit_ppo.data.roller import Roller
from lit_ppo.data.stitcher import Stitcher
from lit_ppo.data.targets import Targets, estimate_teams
from lit_ppo.data.teams import split
from lit_ppo.errors import TrainingError
from lit_ppo.networks.policy import Policy
from lit_ppo.plain import plain

STRIDE = 16  # the most steps between looks at whether enough episodes have ended
ENDS = ("start_memory", "final_step", "final_memory")  # the fields of a segment that have no time


class EpisodeQueue:
    """Each epoch, `roll` and then `exchange`. Ranks roll for different lengths, so nothing here may gather.

    Args:
        size: The steps that an epoch takes.
        longest: The length at which an unfinished episode is an error.
    """

    def __init__(self, policy: Policy, targets: dict[str, Targets], size: int, longest: int) -> None:
        self.policy, self.targets, self.size, self.longest = policy, targets, size, longest
        self._stitcher = Stitcher()
        # For each team, [N, its agents]: episode after episode, in the order in which they ended.
        self.ready: dict[str, Batch] | None = None

    def roll(self, roller: Roller) -> Segment:
        """Until enough episodes have ended to fill an epoch, and for at least one step."""
        missing = self.size - (0 if self.ready is None else len(next(iter(self.ready.values())).share))
        episodes, lengths = roller.episodes, roller.episodes.running[1]
        segments: list[Segment] = []
        while missing > 0 or not segments:
            seen = len(episodes.kept)
            segments.append(roller.roll(min(max(math.ceil(missing / len(lengths)), 1), STRIDE)))
            missing -= sum(episode.length for episode in episodes.kept[seen:])
            if lengths.max() > self.longest:
                raise TrainingError(
                    f"An episode of env {lengths.argmax()} has not ended after {self.longest:,} steps, the most that "
                    "data.whole_episodes holds. Give the env a time limit, or turn data.whole_episodes off."
                )
        joined = concat([segment._replace(**dict.fromkeys(ENDS)) for segment in segments])  # type: ignore[arg-type]
        return joined._replace(
            start_memory=segments[0].start_memory,
            final_step=segments[-1].final_step,
            final_memory=segments[-1].final_memory,
        )

    def exchange(self, segment: Segment, segments: dict[str, Segment]) -> dict[str, Batch]:
        """Take in the segment, and give each team its part of the `size` env steps that have waited longest."""
        log_prob = self._log_prob(segments, envs=segment.reward.shape[1])  # now, before the policy changes
        segment = segment._replace(extras=segment.extras | {"log_prob": log_prob})
        steps = {
            name: getattr(segment, name)
            for name in ("step", "reward", "action", "cost", "terminated", "truncated", "extras")
        }
        episodes = self._stitcher.add(steps, segment.step.active, segment.ended)
        ready: dict[str, Batch] = concat(
            [self.ready, self._with_targets(episodes, segment) if len(episodes["reward"]) else None]
        )
        self.ready = map_tensors(lambda tensor: tensor[self.size :].clone(), ready)
        return map_tensors(itemgetter(slice(self.size)), ready)

    def _log_prob(self, segments: dict[str, Segment], envs: int) -> Tensor:
        """As an extra of the env's segment: [T, B], or with several agents [T, B, slots]."""
        each = [self.targets[team].evaluate(segment)[0] for team, segment in segments.items()]
        return each[0] if "" in segments else torch.cat([log_prob.unflatten(1, (envs, -1)) for log_prob in each], dim=2)

    def _with_targets(self, episodes: dict[str, Any], segment: Segment) -> dict[str, Batch]:
        """The episodes, end to end, are the segment of one env. It stops at an ending, so its final step is idle."""
        fields = map_tensors(lambda tensor: tensor[:, None], episodes)
        ends = map_tensors(itemgetter(slice(1)), {name: getattr(segment, name) for name in ENDS})
        one_env = segment._replace(**fields, **ends)
        return estimate_teams(self.targets, split(self.policy, one_env))

    def drop_unfinished(self) -> None:
        self._stitcher.held = None

    def state_dict(self) -> dict[str, Any]:
        return plain({"held": self._stitcher.held, "ready": self.ready})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        held, ready = map_tensors(lambda tensor: tensor.to(self.policy.device), (state["held"], state["ready"]))
        if held:
            held["steps"]["step"] = Step(*held["steps"]["step"])
        self._stitcher.held = held
        self.ready = ready and {team: Batch(Step(*step), *rest) for team, (step, *rest) in ready.items()}
