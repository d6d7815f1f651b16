"""Playing the envs with an untrained policy, and judging what they return."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import fmean

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.envs.infos import keys_in
from lit_ppo.envs.inspection import abilities_of, time_limit
from lit_ppo.module import PPO
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.policy import DEFAULT_HORIZON, Policy
from lit_ppo.rollout.roller import Actor, Roller
from lit_ppo.runs.idle_features import misspelling_of, needs_endings
from lit_ppo.support.seeding import seed_globals
from lit_ppo.tools.doctor import SEE_AN_ENDING, Finding
from lit_ppo.types import Segment

CHECK_EVERY = 32  # steps between checks of the time
ALL_AGENTS = "@agents"  # a central critic's view of the agents, which has zeros for those that are absent
LARGE_RETURN = 100  # discounted. It matters only without normalised values
LONG_EPISODE = 1000
SLOW_STEP = 1e-3  # seconds, above which worker processes are faster
WIDEN = "Widen observation_space, or clip the observation. Bounds decide how an image is scaled."
TIME_LIMIT = (
    "Return truncated=True after some number of steps, or add {class_path: gymnasium.wrappers.TimeLimit, init_args: "
    "{max_episode_steps: N}} to data.wrappers."
)

ENOUGH = 8  # episodes must end before a pattern in all of their endings is reported
MODES = {
    AutoresetMode.SAME_STEP: "It starts the next episode in the step that ends one",
    AutoresetMode.NEXT_STEP: "It starts the next episode in the step after one ends, which is left out of training",
    AutoresetMode.DISABLED: "Each env is reset when its episode ends",
}


def make_roller(
    policy: Policy, envs: VectorEnv, seed: int | None, info_keys: Iterable[str] = (), keep: bool = False
) -> Roller:
    actor, memory = Actor(policy, torch.Generator().manual_seed(0)), policy.blank_memory(envs.num_envs)
    return Roller(envs, actor, seed=seed, memory=memory, window=0, keep=keep, info_keys=info_keys)


class Survey:
    def __init__(self, model: PPO, data: RolloutDataModule, envs: VectorEnv) -> None:
        self.model, self.data, self.policy = model, data, model.policy
        self.roller = make_roller(self.policy, envs, None, data.env_maker.info_keys, keep=True)
        self.time_limit = time_limit(envs)
        self.out_of_bounds: dict[str, Finding] = {}  # by entry, the first value outside its space
        self.rewards: list[torch.Tensor] = []
        self.legal: list[float] = []  # the share of legal choices, in each segment that had a mask
        self.saw_cost = self.saw_truncation = False
        self.endings = Counter[str]()  # "all" episode ends, and the kinds that `_count_endings` lists

    def play(self, steps: int, seconds: float) -> None:
        """Play until the steps or the seconds are used up. Raise whatever would stop a run."""
        seed_globals(0)
        self.roller.reset(0)
        while seconds > 0:
            if (left := (steps if self.roller.episodes.total else 4 * steps) - self.roller.vector_steps) <= 0:
                return
            started = time.perf_counter()
            with evaluating(self.policy):
                self.segment = self.roller.roll(min(CHECK_EVERY, self.data.rollout_steps, left))
            seconds -= time.perf_counter() - started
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
                        entry = f"{name!r} of {team}" if team else repr(name)
                        text = f"The observation {entry} is outside its space: {problem}."
                        self.out_of_bounds.setdefault(entry, Finding("problem", "observations", text, WIDEN))

    def _count_endings(self, segment: Segment) -> None:
        """Count the episode ends by kind, which shows how the env resets.

        "before" and "after": the final observation equals the previous or the next observation.
        "followed": the segment has a next step. "unpaid": that step's reward is 0. "at_once": it ends an episode too.
        """
        ended, obs = segment.ended, segment.step.obs
        after = {name: torch.cat([part[1:], segment.final_step.obs[name][None]]) for name, part in obs.items()}
        if count := int(ended.sum()):
            self.endings.update(all=count, at_once=int((ended[1:] & ended[:-1]).sum()))
            for which, other in {"before": obs, "after": after}.items():
                equal = [(part == other[name][ended]).reshape(count, -1) for name, part in segment.ended_obs.items()]
                self.endings[which] += int(torch.cat(equal, 1).all(1).sum())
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


def findings(survey: Survey) -> Iterator[Finding]:
    if not survey.out_of_bounds:
        yield Finding("ok", "observations", f"All {survey.roller.env_steps:,} were finite and within their space.")
    legal = f"{fmean(survey.legal):.0%} of the choices are legal on average." if survey.legal else "The env gives none."
    yield from (Finding("ok", "masks", legal), _costs(survey), _rewards(survey), _episodes(survey), _speed(survey))
    yield from _info_keys(survey)


def _costs(survey: Survey) -> Finding:
    limit, episodes = survey.model.signals.limits.get("cost"), survey.roller.episodes.kept
    if not survey.saw_cost:
        if limit is None:
            return Finding("ok", "costs", "The env gave none.")
        return Finding(
            "warning",
            "costs",
            "model.lagrangian is set, but no cost was seen.",
            'Give it in info["cost"], or as the third of six values from step. Costs may be rare, but a run in which '
            "the env never gives one, even of 0, fails.",
        )
    text = f"An episode costs {fmean(e.cost for e in episodes):.3g} on average." if episodes else "Steps have costs."
    if limit is None:
        return Finding("note", "costs", text, "They are only logged. To limit them, set --model.lagrangian.cost_limit.")
    return Finding("ok", "costs", f"{text} The limit is {limit:g}.")


def _info_keys(survey: Survey) -> Iterator[Finding]:
    asked, episodes = survey.data.env_maker.info_keys, survey.roller.episodes
    given = set(episodes.infos).union(*(keys_in(episode.info) for episode in episodes.kept))
    for key in (key for key in asked if key not in given):
        if near := misspelling_of(key, given - asked.keys()):
            yield Finding(
                "problem", "info", f"The run needs info[{key!r}], but the env gives {near!r}.", "Use one name."
            )
        elif key != "cost":
            yield Finding("warning", "info", f"No env gave info[{key!r}].", "Check its name, unless it is rare.")


def _rewards(survey: Survey) -> Finding:
    rewards, episodes, data = torch.cat(survey.rewards).double(), survey.roller.episodes.kept, survey.data
    if not rewards.any():
        advice = "If rewards are just rare, shape them, raise model.entropy_coef, or add --config overlays/sil."
        return Finding("warning", "reward scale", f"Every reward in {len(rewards):,} steps was 0.", advice)
    text = f"From {rewards.min().item():.3g} to {rewards.max().item():.3g} a step"
    has_mean = episodes and not data.spec.is_turn_based
    text += f", and {fmean(e.reward for e in episodes):.4g} an episode on average." if has_mean else "."
    horizon = min(1 / max(1 - data.gamma, 1e-9), max((e.length for e in episodes), default=survey.roller.vector_steps))
    scale = max(rewards.abs().mean().item() * horizon, rewards.abs().max().item())
    if scale > LARGE_RETURN and not (data.normalize_rewards or data.sign_rewards or survey.model.normalize_values):
        advice = "The critic's loss would swamp the policy's. Set model.normalize_values to true."
        return Finding("warning", "reward scale", text, advice)
    return Finding("ok", "reward scale", text)


def _episodes(survey: Survey) -> Finding:
    lengths, limit = [episode.length for episode in survey.roller.episodes.kept], survey.time_limit
    longest = int(survey.roller.episodes.running[1].max())
    if not lengths:
        text = f"No episode ended in {longest:,} steps"
        if limit:
            return Finding("note", "episodes", f"{text}. They are cut at {limit:,}.", SEE_AN_ENDING)
        text, advice = f"{text}, and no time limit was found.", "If its limit is longer, raise --steps or --seconds."
        if feature := "data.whole_episodes" if survey.data.whole_episodes else needs_endings(survey.model, survey.data):
            advice = f"{feature} works only on episodes that end. {advice} Otherwise: {TIME_LIMIT}"
            return Finding("problem" if longest >= LONG_EPISODE else "warning", "episodes", text, advice)
        advice = (
            "A continuing task trains as it is: episode/return stays empty, and evaluation cuts its "
            f"episodes at evaluation.max_steps, or else at {DEFAULT_HORIZON:,}. {advice} Otherwise: {TIME_LIMIT}"
        )
        return Finding("warning", "episodes", text, advice)
    span = f"{min(lengths):,} to {max(lengths):,} steps, {fmean(lengths):,.1f} on average"
    is_fixed = len(lengths) > 1 and min(lengths) == max(lengths) >= longest
    text = f"{len(lengths):,} ended, with a length of {f'{lengths[0]:,}' if is_fixed else span}."
    if limit or survey.saw_truncation or max(lengths) == 1 or survey.data.spec.is_turn_based:  # its rules end a game
        return Finding("ok", "episodes", f"{text} They are cut at {limit:,}." if limit else text)
    if is_fixed:
        advice = "If a time limit ends them, and the policy cannot observe the time, return truncated instead."
        return Finding("note", "episodes", f"{text} All were terminated.", advice)
    advice = f"A trained policy may never end an episode. Unless the env has a limit that is longer: {TIME_LIMIT}"
    return Finding("warning", "episodes", f"{text} No time limit was found.", advice)


def _speed(survey: Survey) -> Finding:
    seconds, steps, data = survey.roller.env_seconds, survey.roller.env_steps, survey.data
    is_separate = abilities_of(survey.roller.envs).has_separate_envs
    how = f"under {data.env_maker.vectorization}" if is_separate else "in a batch"
    envs, total = f"{survey.roller.num_envs} envs {how}", data.total_steps * seconds / steps
    text = f"{steps / seconds:,.0f} steps a second, with {envs}: {math.ceil(total):,} s for data.total_steps."
    if seconds / steps > SLOW_STEP and how == "under sync" and data.num_envs > 1:
        return Finding("note", "env speed", text, "With several cores, set data.vectorization to async.")
    return Finding("ok", "env speed", text)


def resets(survey: Survey) -> Finding:
    endings, mode = survey.endings, survey.roller.autoreset_mode
    if not endings["all"]:
        return Finding("note", "resets", "Unknown: no episode ended.", SEE_AN_ENDING)
    if (
        any(episode.length > 1 for episode in survey.roller.episodes.kept)
        and endings["followed"] >= ENOUGH
        and endings["at_once"] >= endings["followed"] * 0.99
    ):
        text = "Once an env's episode has ended, it ends again at every step, so the env does not reset itself."
        return Finding("problem", "resets", text, "In step, reset each env whose episode has ended.")
    if (
        mode is AutoresetMode.SAME_STEP
        and endings["unpaid"] == endings["followed"] >= ENOUGH
        and int((torch.cat(survey.rewards) == 0).sum()) <= endings["all"]
    ):
        text = "Only the step after an episode's end has no reward, so it seems to be a filler step."
        return Finding("warning", "resets", text, "If the env resets in that step, set data.autoreset to next_step.")
    if mode is AutoresetMode.SAME_STEP and endings["before"] == endings["all"]:
        return Finding(
            "note",
            "resets",
            'It gives no info["final_obs"], so the last step before a time-out is not trained on.',
            'To train on it, give all envs\' observations from before any reset as info["final_obs"].',
        )
    if mode is AutoresetMode.SAME_STEP and endings["after"] == endings["all"] >= ENOUGH:
        text = "Each final observation equals the next episode's first, so time-outs get the wrong value."
        return Finding("problem", "resets", text, "Copy the final observations before the reset overwrites them.")
    return Finding("ok", "resets", f"{MODES[mode]}.")
