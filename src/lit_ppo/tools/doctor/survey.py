"""Playing the envs with an untrained policy, and recording what they return."""

import time
from collections import Counter

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from gymnasium.vector import VectorEnv

from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.envs.inspection import time_limit
from lit_ppo.module import PPO
from lit_ppo.networks.layers import evaluating
from lit_ppo.rollout.roller import Actor, Roller
from lit_ppo.support.seeding import seed_globals
from lit_ppo.types import Segment

CHECK_EVERY = 32  # steps between checks of the time
ALL_AGENTS = "@agents"  # a central critic's view of the agents, which has zeros for those that are absent


class Survey:
    def __init__(self, model: PPO, data: RolloutDataModule, envs: VectorEnv) -> None:
        self.model, self.data, self.policy = model, data, model.policy
        memory = self.policy.blank_memory(envs.num_envs)
        actor = Actor(self.policy, torch.Generator().manual_seed(0))
        self.roller = Roller(envs, actor, memory=memory, window=0, keep=True, info_keys=data.env_maker.info_keys)
        self.time_limit = time_limit(envs)
        self.out_of_bounds: dict[str, str] = {}  # by entry, the first value outside its space
        self.rewards: list[torch.Tensor] = []
        self.legal: list[float] = []  # the share of legal choices, in each segment that had a mask
        self.saw_cost = self.saw_truncation = False
        self.endings = Counter[str]()  # "all" episode ends, and the kinds that `_count_endings` lists
        self.seconds = 0.0

    def play(self, steps: int, seconds: float) -> None:
        """Play until the steps or the seconds are used up. Raise whatever would stop a run."""
        seed_globals(0)
        roller = self.roller
        roller.reset(0)
        while self.seconds < seconds:
            if (left := (steps if roller.episodes.total else 4 * steps) - roller.vector_steps) <= 0:
                return
            started = time.perf_counter()
            with evaluating(self.policy):
                self.segment = roller.roll(min(CHECK_EVERY, self.data.rollout_steps, left))
            self.seconds += time.perf_counter() - started
            self._record(self.segment)

    def _record(self, segment: Segment) -> None:
        self.saw_cost |= bool(segment.cost.any())
        self._count_endings(segment)
        segments = self.policy.split({"": segment})
        # In a turn-based game, the rewards' sum is often 0, and only the mover has a mask.
        is_turn_based = self.policy.spec.is_turn_based
        for steps in [segments[team] for team in self.policy.actor_critics] if is_turn_based else [segment]:
            self.rewards.append(steps.reward.flatten() if is_turn_based else steps.reward[steps.step.active])
            if steps.step.action_mask is not None and steps.step.active.any():
                self.legal.append(steps.step.action_mask[steps.step.active].float().mean().item())
        for team, policy in self.policy.actor_critics.items():
            steps = segments[team]
            self.saw_truncation |= bool(steps.truncated.any())
            is_truncated = (steps.truncated & ~steps.terminated)[steps.ended]  # a terminal observation is never used
            for name, leaf in policy.spec.leaves.items():
                if isinstance(leaf, Box | MultiBinary) and not name.startswith(ALL_AGENTS):
                    values = torch.cat([steps.step.obs[name][steps.step.active], steps.ended_obs[name][is_truncated]])
                    if problem := _find_out_of_bounds(leaf, values.numpy()):
                        self.out_of_bounds.setdefault(f"{name!r} of {team}" if team else repr(name), problem)

    def _count_endings(self, segment: Segment) -> None:
        """Count the episode ends by kind, which shows how the env resets.

        "before" and "after": the final observation equals the previous or the next observation.
        "followed": the segment has a next step. "unpaid": that step's reward is 0. "at_once": it ends an episode too.
        """
        ended, obs = segment.ended, segment.step.obs
        before = {name: part[ended] for name, part in obs.items()}
        after = {name: torch.cat([part[1:], segment.final_step.obs[name][None]])[ended] for name, part in obs.items()}
        if count := int(ended.sum()):
            self.endings.update(all=count, at_once=int((ended[1:] & ended[:-1]).sum()))
            for which, other in {"before": before, "after": after}.items():
                equal = [(part == other[name]).reshape(count, -1).all(1) for name, part in segment.ended_obs.items()]
                self.endings[which] += int(torch.stack(equal).all(0).sum())
            following = segment.reward[1:][ended[:-1]]
            self.endings.update(followed=len(following), unpaid=int((following == 0).sum()))


def _find_out_of_bounds(leaf: Box | MultiBinary, values: np.ndarray) -> str | None:
    """Describe the first value outside the bounds, if any. The roller itself checks Discrete spaces."""
    low, high = (np.broadcast_to(getattr(leaf, name, bound), leaf.shape) for name, bound in (("low", 0), ("high", 1)))
    if not len(outside := np.argwhere((values < low) | (values > high))):
        return None
    row, *index = outside[0].tolist()
    place = tuple(index)
    return f"the number at {index} is {values[row][place]:g}, and its bounds are {low[place]:g} and {high[place]:g}"
