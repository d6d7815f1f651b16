"""Running the checks in turn. An error in one becomes a finding, and the others still run."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import ParamSpec

import torch

from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.envs.inspection import abilities_of
from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.module import PPO
from lit_ppo.networks.policy import Policy, PolicySpec
from lit_ppo.rollout.evaluation import CannotEvaluate, can_be_lent
from lit_ppo.rollout.minibatches import minibatches
from lit_ppo.runs.assemble import make_plan
from lit_ppo.support.distributed import held_back
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.tools.doctor import UNLESS_MEANT, Finding, checkers, repeats, verdicts
from lit_ppo.tools.doctor.survey import Survey
from lit_ppo.types import Segment

P = ParamSpec("P")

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
    policy, maker = model.policy, data.env_maker
    yield Finding("ok", "spaces", _spaces(data.spec))
    yield Finding("ok", "encoders", policy.summary())
    survey = Survey(model, data, data.open_envs())
    played = list(_run_check("playing", survey.play, steps, seconds))
    yield from (finding for finding in played if finding.level == "warning")
    errors = [finding for finding in played if finding.level != "warning"]
    evaluation = [] if errors else list(_run_check("evaluation", _evaluation, policy, data))
    is_batch = not abilities_of(survey.roller.envs).has_separate_envs
    if not is_batch:  # a batch is checked as it is, since a simulator may be made only once
        data.close_envs()  # no check holds more envs than training does, since some can exist only once
        yield from _run_check("env checker", checkers.run_checker, maker, policy.spec)
    yield from _run_check("observations", verdicts.out_of_bounds, survey)
    if errors:
        yield from errors
        yield Finding(
            "note", "other checks", "They need an env that can be played.", "Run doctor again once it can be."
        )
        return
    yield from verdicts.findings(survey)
    yield from evaluation
    num_envs = min(data.num_envs, 2)
    if is_batch:
        yield from verdicts.of_a_batch(survey)
        yield from _run_check("seeding", repeats.seeding, policy, lambda: nullcontext(data.open_envs()), is_batch=True)
    else:
        yield from _run_check("seeding", repeats.seeding, policy, lambda: closing(maker.vector(num_envs)))
    if not is_batch or isinstance(survey.roller.envs, TensorVectorEnv):
        yield from _run_check("resume", repeats.resume, policy, maker, num_envs, survey.roller)
    yield from _run_check("recomputing", repeats.recomputing, model, data)
    yield from _run_check("loss", _loss, model, data, survey.segment)


def _evaluation(policy: Policy, data: RolloutDataModule) -> Iterator[Finding]:
    try:
        data.evaluation_envs.open(data.env_maker, policy, 1, data.open_envs())
    except CannotEvaluate as problem:
        cause = f"since no env can be made beside the training envs: {problem}"
        if can_be_lent(data.open_envs(), policy):
            text = f"A run will be evaluated only at its end, {cause}"
            advice = "To evaluate earlier, set evaluation.env."
        else:
            text = f"A run will not be evaluated, {cause}"
            advice = "Set evaluation.episodes to 0, and score the run with the test command."
        yield Finding("note", "evaluation", text, advice)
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
    topic: str, check: Callable[P, Iterator[Finding] | None], *arguments: P.args, **options: P.kwargs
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


def _spaces(spec: PolicySpec) -> str:
    lines = [f"{', '.join(agents)}: {Spec(*spec.streams[team][0][:2])}" for team, agents in spec.teams.items()]
    return "\n".join(lines) or str(spec)
