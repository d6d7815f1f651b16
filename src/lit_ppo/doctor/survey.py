"""What playing the envs with an untrained policy shows."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from gymnasium.vector import VectorEnv

from lit_ppo.batch import Segment
from lit_ppo.data.datamodule import RolloutDataModule
from lit_ppo.data.roller import Roller
from lit_ppo.data.teams import split
from lit_ppo.doctor import Finding
from lit_ppo.joint import AGENTS
from lit_ppo.module import PPO
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.policy import spaces_of
from lit_ppo.seeding import seed_globals

STRIDE = 32  # steps between looks at the clock
LARGE_RETURN, SMALL_RETURN = 100, 0.01  # discounted. The first is for a critic that is not normalised
LONG_EPISODE = 1000
SLOW_STEP = 1e-3  # seconds, from which worker processes pay
TIME_LIMIT = (
    "Return truncated=True after some number of steps, or add {class_path: gymnasium.wrappers.TimeLimit, init_args: "
    "{max_episode_steps: N}} to data.wrappers."
)


class Survey:
    def __init__(self, model: PPO, data: RolloutDataModule, envs: VectorEnv) -> None:
        self.model, self.data, self.policy = model, data, model.policy
        memory = self.policy.blank_memory(envs.num_envs)
        self.roller = Roller(envs, self._timed_act, memory=memory, window=0, keep=True)
        self.strays: dict[str, str] = {}  # by entry, the first value outside its space
        self.rewards: list[torch.Tensor] = []
        self.legal: list[float] = []  # the share of choices, in each stretch that had a mask
        self.saw_cost = self.saw_truncation = False
        self.seconds = self.acting_seconds = 0.0

    def play(self, steps: int, seconds: float) -> Iterator[Finding]:
        """Raises whatever would stop a run."""
        seed_globals(0)
        noise = self.policy.noise(self.data.num_envs, torch.Generator().manual_seed(0))
        roller = self.roller
        roller.reset(0)
        while (
            self.seconds < seconds and (left := steps * (1 if roller.episodes.total else 4) - roller.vector_steps) > 0
        ):
            started = time.perf_counter()
            with evaluating(self.policy):
                self.segment = roller.roll(min(STRIDE, self.data.rollout_steps, left), noise=noise)
            self.seconds += time.perf_counter() - started
            self._note(self.segment)
        yield from ()

    def observations(self) -> Iterator[Finding]:
        advice = "Widen observation_space, or clip the observation. Bounds decide how an image is scaled."
        for name, stray in self.strays.items():
            yield Finding("problem", "observations", f"The observation {name} is outside its space: {stray}.", advice)

    def findings(self) -> Iterator[Finding]:
        if not self.strays:
            yield Finding("ok", "observations", f"All {self.roller.env_steps:,} were finite and within their space.")
        legal = f"{fmean(self.legal):.0%} of the choices are legal on average." if self.legal else "The env gives none."
        yield from (Finding("ok", "masks", legal), self._costs(), self._rewards(), self._episodes(), self._speed())

    def _timed_act(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = self.policy.act(*args, **kwargs)
        self.acting_seconds += time.perf_counter() - started
        return result

    def _note(self, segment: Segment) -> None:
        self.rewards.append(segment.reward[segment.step.active])
        self.saw_cost |= bool(segment.cost.any())
        if segment.step.action_mask is not None:
            self.legal.append(segment.step.action_mask.float().mean().item())
        for team, own in split(self.policy, segment).items():
            self.saw_truncation |= bool(own.truncated.any())
            cut = (own.truncated & ~own.terminated)[own.ended]  # no network sees what follows a termination
            for name, leaf in spaces_of(self.policy, team).leaves.items():
                # A central critic's view of the agents has blanks for those that are absent.
                if isinstance(leaf, Box | MultiBinary) and not name.startswith(AGENTS):
                    values = torch.cat([own.step.obs[name][own.step.active], own.ended_obs[name][cut]])
                    if stray := _stray(leaf, values.numpy()):
                        self.strays.setdefault(repr(name) + f" of {team}" * bool(team), stray)

    def _costs(self) -> Finding:
        lagrangian, episodes = self.model.lagrangian, self.roller.episodes.kept
        if not self.saw_cost:
            if lagrangian is None:
                return Finding("ok", "costs", "The env gave none.")
            advice = 'Give it in info["cost"], or as the third of six values from step, unless costs are just rare.'
            return Finding("warning", "costs", "model.lagrangian is set, but no cost was seen.", advice)
        text = (
            f"An episode costs {fmean(e.cost for e in episodes):.3g} on average." if episodes else "Steps have costs."
        )
        if lagrangian is None:
            advice = "They are only logged. To limit them, set --model.lagrangian.cost_limit."
            return Finding("note", "costs", text, advice)
        return Finding("ok", "costs", f"{text} The limit is {lagrangian.config.cost_limit:g}.")

    def _rewards(self) -> Finding:
        rewards, episodes, data = torch.cat(self.rewards).double(), self.roller.episodes.kept, self.data
        if not rewards.any():
            advice = "If it is just rare, shape it, raise model.entropy_coef, or add --config overlays/sil."
            return Finding("warning", "reward scale", f"Every reward in {len(rewards):,} steps was 0.", advice)
        text = f"From {rewards.min():.3g} to {rewards.max():.3g} a step"
        text += f", and {fmean(e.reward for e in episodes):.4g} an episode on average." if episodes else "."
        horizon = min(
            1 / max(1 - data.gamma, 1e-9), max((e.length for e in episodes), default=self.roller.vector_steps)
        )
        scale = max(rewards.abs().mean().item() * horizon, rewards.abs().max().item())
        if not (data.normalize_rewards or data.sign_rewards):
            if scale > LARGE_RETURN and not self.model.normalize_values:
                advice = "The critic's loss would swamp the policy's. Set model.normalize_values to true."
                return Finding("warning", "reward scale", text, advice)
            if scale < SMALL_RETURN:
                advice = "The critic's own noise would hide returns this small. Set data.normalize_rewards to true."
                return Finding("warning", "reward scale", text, advice)
        return Finding("ok", "reward scale", text)

    def _episodes(self) -> Finding:
        lengths, limit = [episode.length for episode in self.roller.episodes.kept], self._declared_limit()
        longest = int(self.roller.episodes.running[1].max())
        if not lengths:
            text = f"No episode ended in {longest:,} steps"
            if limit:
                return Finding(
                    "note",
                    "episodes",
                    f"{text}. They are cut at {limit:,}.",
                    "Raise --steps or --seconds to see one end.",
                )
            advice = f"Without one there is no return to log, and each evaluation runs to its cap. {TIME_LIMIT}"
            advice += " If the env has a longer limit of its own, raise --steps or --seconds to see it."
            level: Any = "problem" if longest >= LONG_EPISODE else "warning"
            return Finding(level, "episodes", f"{text}, and no time limit was found.", advice)
        span = f"{min(lengths):,} to {max(lengths):,} steps, {fmean(lengths):,.1f} on average"
        is_fixed = len(lengths) > 1 and min(lengths) == max(lengths) >= longest
        text = f"{len(lengths):,} ended, with a length of {f'{lengths[0]:,}' if is_fixed else span}."
        if limit or self.saw_truncation or max(lengths) == 1:
            return Finding("ok", "episodes", text + f" They are cut at {limit or 0:,}." * bool(limit))
        if is_fixed:
            advice = "If it is the clock that ends them, and the policy cannot see it, return truncated instead."
            return Finding("note", "episodes", f"{text} All were terminated.", advice)
        advice = f"A trained policy may never end an episode. Unless the env has a limit that is longer: {TIME_LIMIT}"
        return Finding("warning", "episodes", f"{text} No time limit was found.", advice)

    def _declared_limit(self) -> int | None:
        with closing(self.data.env_maker.make()) as env:
            limits = [getattr(env.spec, "max_episode_steps", None)]
            limits.append(getattr(env.spec, "kwargs", {}).get("max_num_frames_per_episode"))  # Atari's
            while isinstance(env, gym.Wrapper):
                limits.append(env._max_episode_steps if isinstance(env, gym.wrappers.TimeLimit) else None)
                env = env.env
        return min(filter(None, limits), default=None)

    def _speed(self) -> Finding:
        seconds, steps, data = self.seconds - self.acting_seconds, self.roller.env_steps, self.data
        envs, alone = f"{data.num_envs} envs under {data.env_maker.vectorization}", data.total_steps * seconds / steps
        text = f"{steps / seconds:,.0f} steps a second, with {envs}: {math.ceil(alone):,} s for data.total_steps."
        if seconds / steps > SLOW_STEP and data.env_maker.vectorization == "sync" and data.num_envs > 1:
            return Finding("note", "env speed", text, "With several cores, set data.vectorization to async.")
        return Finding("ok", "env speed", text)


def _stray(leaf: Box | MultiBinary, values: np.ndarray) -> str | None:
    """The roller itself refuses a stray Discrete."""
    low, high = (np.broadcast_to(getattr(leaf, name, bound), leaf.shape) for name, bound in (("low", 0), ("high", 1)))
    if not len(outside := np.argwhere((values < low) | (values > high))):
        return None
    row, *index = outside[0].tolist()
    place = tuple(index)
    return f"the number at {index} is {values[row][place]:g}, and its bounds are {low[place]:g} and {high[place]:g}"
