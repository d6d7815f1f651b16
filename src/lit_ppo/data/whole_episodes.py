"""`data.whole_episodes`: steps are held until their episode ends, and then wait in a queue for an epoch."""

import math
from operator import itemgetter
from typing import Any

from lit_ppo.batch import Batch, Segment, Step, concat, map_tensors
from lit_ppo.data.gatherer import Gatherer
from lit_ppo.data.roller import Roller
from lit_ppo.data.targets import Targets
from lit_ppo.errors import TrainingError
from lit_ppo.plain import plain

STRIDE = 16  # the most steps between looks at whether enough episodes have ended


class EpisodeQueue:
    """Each epoch, `roll` and then `exchange`. Ranks roll for different lengths, so nothing here may gather.

    Args:
        size: The steps that an epoch takes.
        longest: The length at which an unfinished episode is an error.
    """

    def __init__(self, targets: Targets, size: int, longest: int) -> None:
        self.targets, self.size, self.longest = targets, size, longest
        self._gatherer = Gatherer()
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
        extras = segment.extras | {"log_prob": self.targets.evaluate(segment)[0]}  # now, before the policy changes
        steps = {name: getattr(segment, name) for name in ("step", "reward", "terminated", "truncated")}
        episodes = self._gatherer.add(steps | {"extras": extras}, segment.step.active, segment.ended)
        ready = concat([self.ready, self._with_targets(episodes, segment) if len(episodes["reward"]) else None])
        self.ready = map_tensors(lambda tensor: tensor[self.size :].clone(), ready)
        return map_tensors(itemgetter(slice(self.size)), ready)

    def _with_targets(self, episodes: dict[str, Any], segment: Segment) -> Batch:
        """The episodes, end to end, are the segment of one env. It stops at an ending, so its final step is idle."""
        fields = map_tensors(lambda tensor: tensor[:, None], episodes)
        final_step, final_memory = map_tensors(itemgetter(slice(1)), (segment.final_step, segment.final_memory))
        one_env = segment._replace(**fields, final_step=final_step, final_memory=final_memory)
        return self.targets.estimate(one_env)._replace(log_prob=one_env.extras["log_prob"])

    def drop_unfinished(self) -> None:
        self._gatherer.held = None

    def state_dict(self) -> dict[str, Any]:
        return plain({"held": self._gatherer.held, "ready": self.ready})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        held, ready = map_tensors(lambda tensor: tensor.to(self.targets.policy.device), (state["held"], state["ready"]))
        if held:
            held["steps"]["step"] = Step(*held["steps"]["step"])
        self._gatherer.held = held
        self.ready = ready and Batch(Step(*ready[0]), *ready[1:])
