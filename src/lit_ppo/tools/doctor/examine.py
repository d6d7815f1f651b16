"""Running the checks in turn. An error in one becomes a finding, and the others still run."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from copy import deepcopy
from typing import Any, ParamSpec

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.envs.inspection import abilities_of
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.restore import MAX_REPLAY_STEPS, CannotRestore
from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.module import PPO
from lit_ppo.networks.distributions import Joint
from lit_ppo.networks.layers import OutputLayer, evaluating
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.evaluation import CannotEvaluate, can_be_lent
from lit_ppo.rollout.minibatches import minibatches
from lit_ppo.rollout.roller import Actor, Roller
from lit_ppo.runs.assemble import make_plan
from lit_ppo.runs.compiling import Compiler
from lit_ppo.runs.first_ratio import ActingMode, check_first_ratio
from lit_ppo.support.distributed import held_back
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.support.seeding import seed_globals
from lit_ppo.tools.doctor import SEEDING_ADVICE, UNLESS_MEANT, Finding, checkers
from lit_ppo.tools.doctor.survey import Survey, findings, make_roller, resets
from lit_ppo.types import Segment

P = ParamSpec("P")

STEPS = 250
RESUME_INTERVALS = (7, 24, 77, 203, 61)  # uneven, so that the stops fall at different points of an episode
TOLERANCE = 1e-3
ACTED = "log_prob_while_acting"

# The advice for an error that would have stopped a run, by the check that it stopped.
ADVICE = {
    "playing": (
        "Correct that, and run doctor again. A NaN often comes from a division by zero or a simulation that diverges. "
        "An observation that is outside its space needs a wider space, or clipping. A mask needs one entry for each "
        "choice, and one legal action until the episode has ended."
    ),
    "recomputing": "Change that layer, and run doctor again.",
    "loss": "Correct that term of the loss.",
}


def examine(model: PPO, data: RolloutDataModule, steps: int, seconds: float) -> Iterator[Finding]:
    """Yield the findings for `data`'s env, for which `model` must have been built."""
    policy, maker, spec = model.policy, data.env_maker, data.spec
    teams = (f"{', '.join(agents)}: {Spec(*spec.streams[team][0][:2])}" for team, agents in spec.teams.items())
    yield Finding("ok", "spaces", "\n".join(teams) or str(spec))
    yield Finding("ok", "encoders", policy.summary())
    survey = Survey(model, data, data.open_envs())
    played = list(_run_check("playing", survey.play, steps, seconds))
    yield from (finding for finding in played if finding.level == "warning")
    errors = [finding for finding in played if finding.level != "warning"]
    evaluation = [] if errors else list(_run_check("evaluation", _evaluation, policy, data))
    is_batch = not abilities_of(survey.roller.envs).has_separate_envs
    if not is_batch:  # a batch is checked as it is, since a simulator may be made only once
        data.close_envs()  # no check holds more envs than training does, since some can exist only once
        for of_task in maker.by_task().values():
            yield from _run_check("env checker", checkers.run_checker, of_task, policy.spec)
    yield from survey.out_of_bounds.values()
    if errors:
        yield from errors
        yield Finding(
            "note", "other checks", "They need an env that can be played.", "Run doctor again once it can be."
        )
        return
    yield from findings(survey)
    yield from evaluation
    num_envs = min(data.num_envs, max(len(maker.tasks), 2))
    can_resume = not is_batch or isinstance(survey.roller.envs, TensorVectorEnv)
    if is_batch:
        yield resets(survey)
    if not can_resume:
        yield Finding(
            "note",
            "resume",
            "It will not be exact, and new episodes will start. The weights, statistics and metrics are kept.",
            "For an exact resume, write it as a TensorEnv, or as a Gymnasium Env with vectorization sync or async.",
        )
    yield from _run_check("seeding", _seeding, policy, data, num_envs, is_batch)
    if can_resume:
        yield from _run_check("resume", _resume, policy, maker, num_envs, survey.roller)
    yield from _run_check("recomputing", _recomputing, model, data)
    yield from _run_check("loss", _loss, model, data, survey.segment)


def _evaluation(policy: Policy, data: RolloutDataModule) -> Iterator[Finding]:
    try:
        data.evaluation_envs.open(data.env_maker, policy, 1, data.open_envs())
    except CannotEvaluate as problem:
        cause = f"since no env can be made beside the training envs: {problem}"
        if can_be_lent(data.open_envs(), policy):
            text = f"A run will be evaluated only at its end, {cause}"
            yield Finding("note", "evaluation", text, "To evaluate earlier, set evaluation.env.")
        else:
            advice = "Set evaluation.episodes to 0, and score the run with the test command."
            yield Finding("note", "evaluation", f"A run will not be evaluated, {cause}", advice)
    data.evaluation_envs.close()


def _loss(model: PPO, data: RolloutDataModule, segment: Segment) -> Iterator[Finding]:
    """Run every loss term and reward signal, and a subclass's own loss."""
    length = min(make_plan(model, data, ranks=1).chunk_length, len(segment.reward))
    stats = {"env_steps": 0.0, "progress": 0.0}
    segments = model.policy.as_trained_on(model.policy.split({"": segment}))
    for rollout in model.standardize(model.estimate_advantages(segments, stats), stats).values():
        for batch in minibatches(rollout, 1, length, torch.Generator()):
            model.epoch_log.start_step(batch, model.policy, {})
            model.loss(batch).backward()
    model.epoch_log.checked_means(model, epoch=1)
    yield Finding("ok", "loss", "It is finite on a first batch.")


def _run_check(
    topic: str, check: Callable[P, Iterable[Finding] | None], *arguments: P.args, **options: P.kwargs
) -> Iterator[Finding]:
    try:
        with warnings.catch_warnings(), held_back() as texts:
            warnings.filterwarnings("ignore", module="gymnasium.utils.passive_env_checker")  # `checkers` reports it
            yield from check(*arguments, **options) or ()
        yield from (Finding("warning", "env", text, UNLESS_MEANT) for text in texts)
    except (BadInput, TrainingError) as error:
        yield Finding("problem", topic, str(error), ADVICE.get(topic, "Correct the env, and run doctor again."))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        advice = f"It was raised in {place.filename}, line {place.lineno}. Correct that, and run doctor again."
        yield Finding("problem", topic, " ".join([one_line(error), *getattr(error, "__notes__", ())]), advice)


def _seeding(policy: Policy, data: RolloutDataModule, num_envs: int, is_batch: bool) -> Iterator[Finding]:
    def play(seed: int, global_seed: int) -> Segment:
        seed_globals(global_seed)
        with nullcontext(data.open_envs()) if is_batch else closing(data.env_maker.vector(num_envs)) as envs:
            return _roll(policy, make_roller(policy, envs, seed), STEPS)

    first = play(0, 0)
    repeats = _same(first, play(0, 0))
    needs_no_globals = repeats and _same(first, play(0, 1))
    if is_batch and not needs_no_globals:  # simulators keep curricula across resets, and a GPU's physics may not repeat
        text = "A second reset with the same seed gave other episodes, so each evaluation may play other ones."
        yield Finding("note", "seeding", text, "To make them repeat, let reset(seed=...) decide all that is random.")
    elif not repeats:
        text = "The env ignores its seed: the same seed and actions gave other episodes, so runs are not repeatable."
        yield Finding("problem", "seeding", text, SEEDING_ADVICE)
    elif not needs_no_globals:
        text = "The env ignores its seed, and draws from a global generator. Only `sync` runs are then repeatable."
        yield Finding("warning", "seeding", text, SEEDING_ADVICE)
    elif _same(first, play(1000, 0)):
        advice = f"That is fine if the env is deterministic. Otherwise it ignores its seed. {SEEDING_ADVICE}"
        yield Finding("note", "seeding", "Repeatable, but another seed gave the same episodes.", advice)
    else:
        yield Finding("ok", "seeding", "Repeatable: the same seed gives the same episodes, and another gives others.")


def _resume(policy: Policy, maker: EnvMaker, num_envs: int, surveyed: Roller) -> list[Finding]:
    """Stop at several points, and each time compare how the original envs and restored ones go on."""
    advice = (
        "For an exact resume, draw only from self.np_random, and keep any state that outlasts an episode in a wrapper "
        "that has state_dict and load_state_dict."
    )
    stops = _stops(policy, maker, num_envs, surveyed.vector_steps if surveyed.episodes.total else 0)
    for state, segment in stops:
        with closing(maker.vector(num_envs)) as envs:
            try:
                (restored := make_roller(policy, envs, None)).load_state_dict(state)
            except CannotRestore as problem:
                text = f"It will not be exact, and new episodes will start: {problem}."
                return [Finding("warning", "resume", text, advice)]
            seed_globals(steps := len(segment.reward))
            if not _same(segment, _roll(policy, restored, steps)):
                text = "It will not be exact, and there may be no warning: a restored env went on differently."
                return [Finding("warning", "resume", text, advice)]
    if stops[-1][0]["episodes"]["total"]:
        return [Finding("ok", "resume", "It will be exact: envs that were restored in mid-episode went on the same.")]
    text = "Unknown: envs that were restored in their first episode went on the same, but no later episode was reached."
    advice = (
        f"Raise --steps or --seconds to reach one. An episode of over {MAX_REPLAY_STEPS:,} steps is never restored."
    )
    return [Finding("note", "resume", text, advice)]


def _stops(policy: Policy, maker: EnvMaker, num_envs: int, patience: int) -> list[tuple[dict[str, Any], Segment]]:
    """Return the roller's state at each stop, and the steps that followed.

    State that outlasts an episode shows only in a later one, so the last stop waits up to `patience` steps for that.
    """
    stops = []
    with closing(maker.vector(num_envs)) as envs:
        roller = make_roller(policy, envs, 0)
        _roll(policy, roller, RESUME_INTERVALS[0])
        for steps in RESUME_INTERVALS[1:]:
            while steps == RESUME_INTERVALS[-1] and not roller.episodes.total and roller.vector_steps < patience:
                _roll(policy, roller, steps, seed=roller.vector_steps)
            state = roller.state_dict()
            seed_globals(steps)  # as each epoch does
            stops.append((state, _roll(policy, roller, steps)))
    return stops


def _recomputing(model: PPO, data: RolloutDataModule) -> Iterator[Finding]:
    """Compare the stored log-probs and values with the minibatches', and with the distributions that acted."""
    plan = make_plan(model, data, ranks=1)
    sampled: dict[nn.Module, list[Distribution]] = {}  # by head, what it gave at each step
    model = deepcopy(model)
    model.follow_plan(plan, (), {}, Compiler())
    policy = model.policy
    for network in policy.actor_critics.values():
        for head in network.heads.values():
            for layer in (part for part in head.modules() if isinstance(part, OutputLayer)):
                layer.weight.data *= 100  # or a nearly uniform policy would hide any difference
            head.register_forward_hook(lambda head, _, output: sampled.setdefault(head, []).append(output))
    segment = _roll(policy, make_roller(policy, data.open_envs(), 0, data.env_maker.info_keys), data.rollout_steps)
    segments = policy.split({"": segment})
    for team, network in policy.actor_critics.items():
        real = torch.zeros_like(segments[team].reward)
        for name, head in network.heads.items():
            parts = zip(sampled[head], segments[team].sample[name], real, strict=True)
            real += torch.stack([Joint({name: part}, like).log_prob({name: action}) for part, action, like in parts])
        segments[team] = segments[team]._replace(extras=segments[team].extras | {ACTED: real})
    with evaluating(policy):
        rollouts = model.estimate_advantages(policy.as_trained_on(segments), {})

    gaps: dict[str, list[Tensor]] = {"log-probs": [], "values": []}
    ActingMode().start(model)
    for team, rollout in rollouts.items():
        gaps["log-probs"].append((rollout.extras[ACTED] - rollout.log_prob)[rollout.step.active])
        for batch in minibatches(rollout, plan.minibatches[team], plan.chunk_length, torch.Generator()):
            if batch.action:
                check_first_ratio(policy.actor_critics[team], batch)
            with torch.no_grad(), evaluating(policy):  # a critic may have dropout
                output = policy(batch.step, batch.memory)
            gaps["log-probs"].append((output.distribution.log_prob(batch.action) - batch.log_prob)[batch.step.active])
            gaps["values"].append((output.value - batch.value)[batch.step.active])
    largest = {name: torch.cat([*parts, torch.zeros(1)]).abs().max().item() for name, parts in gaps.items()}
    sizes = " and ".join(f"{gap:.1g} in {name}" for name, gap in largest.items())
    if all(gap <= TOLERANCE for gap in largest.values()):
        yield Finding("ok", "recomputing", "Minibatches give the log-probs and values that were stored.")
    else:
        advice = "The first ratio will not be 1. Make the network's outputs depend only on the step and the memory."
        yield Finding("problem", "recomputing", f"Minibatches differ from what was stored, by up to {sizes}.", advice)


def _roll(policy: Policy, roller: Roller, steps: int, seed: int = 0) -> Segment:
    roller.policy = Actor(policy, torch.Generator().manual_seed(seed))
    with evaluating(policy):
        return roller.roll(steps)


def _same(*segments: Segment) -> bool:
    first, second = ([*part.step.obs.values(), part.reward, part.cost, part.ended] for part in segments)
    return all(map(torch.equal, first, second))
