"""What a `Survey` says about the env or the batch of envs, and what to do about it."""

import math
from collections.abc import Iterator
from statistics import fmean

import torch
from gymnasium.vector import AutoresetMode

from lit_ppo.envs.infos import keys_in
from lit_ppo.envs.inspection import abilities_of
from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.networks.policy import DEFAULT_HORIZON
from lit_ppo.runs.idle_features import misspelling_of, needs_endings
from lit_ppo.tools.doctor import SEE_AN_ENDING, Finding
from lit_ppo.tools.doctor.survey import Survey

LARGE_RETURN = 100  # discounted. It matters only without normalised values
LONG_EPISODE = 1000
SLOW_STEP = 1e-3  # seconds, above which worker processes are faster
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


def out_of_bounds(survey: Survey) -> Iterator[Finding]:
    advice = "Widen observation_space, or clip the observation. Bounds decide how an image is scaled."
    for name, problem in survey.out_of_bounds.items():
        yield Finding("problem", "observations", f"The observation {name} is outside its space: {problem}.", advice)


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
        advice = (
            'Give it in info["cost"], or as the third of six values from step. Costs may be rare, but a run in which '
            "the env never gives one, even of 0, fails."
        )
        return Finding("warning", "costs", "model.lagrangian is set, but no cost was seen.", advice)
    text = f"An episode costs {fmean(e.cost for e in episodes):.3g} on average." if episodes else "Steps have costs."
    if limit is None:
        advice = "They are only logged. To limit them, set --model.lagrangian.cost_limit."
        return Finding("note", "costs", text, advice)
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
    low, high = rewards.min().item(), rewards.max().item()
    text = f"From {low:.3g} to {high:.3g} a step"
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


def of_a_batch(survey: Survey) -> Iterator[Finding]:
    yield _resets(survey)
    if isinstance(survey.roller.envs, TensorVectorEnv):  # `repeats.resume` tests these
        return
    text = "It will not be exact, and new episodes will start. The weights, statistics and metrics are kept."
    advice = "For an exact resume, write it as a TensorEnv, or as a Gymnasium Env with vectorization sync or async."
    yield Finding("note", "resume", text, advice)


def _resets(survey: Survey) -> Finding:
    endings, mode = survey.endings, survey.roller.autoreset_mode
    if not endings["all"]:
        return Finding("note", "resets", "Unknown: no episode ended.", SEE_AN_ENDING)
    lengths = [episode.length for episode in survey.roller.episodes.kept]
    if (
        max(lengths, default=1) > 1
        and endings["followed"] >= ENOUGH
        and endings["at_once"] >= endings["followed"] * 0.99
    ):
        text = "Once an env's episode has ended, it ends again at every step, so the env does not reset itself."
        return Finding("problem", "resets", text, "In step, reset each env whose episode has ended.")
    if mode is AutoresetMode.SAME_STEP and endings["unpaid"] == endings["followed"] >= ENOUGH:
        rewards = torch.cat(survey.rewards)
        if int((rewards == 0).sum()) <= endings["all"]:
            text = "Only the step after an episode's end has no reward, so it seems to be a filler step."
            return Finding(
                "warning", "resets", text, "If the env resets in that step, set data.autoreset to next_step."
            )
    if mode is AutoresetMode.SAME_STEP and endings["before"] == endings["all"]:
        text = 'It gives no info["final_obs"], so the last step before a time-out is not trained on.'
        advice = 'To train on it, give all envs\' observations from before any reset as info["final_obs"].'
        return Finding("note", "resets", text, advice)
    if mode is AutoresetMode.SAME_STEP and endings["after"] == endings["all"] >= ENOUGH:
        text = "Each final observation equals the next episode's first, so time-outs get the wrong value."
        return Finding("problem", "resets", text, "Copy the final observations before the reset overwrites them.")
    return Finding("ok", "resets", f"{MODES[mode]}.")
