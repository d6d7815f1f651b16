"""Training a study's trials until there are enough."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from optuna.trial import FrozenTrial, TrialState

from lit_ppo.runs.callbacks.progress import short
from lit_ppo.runs.storage.provenance import SOURCE, Provenance
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.tools.experiments.grid import Variant
from lit_ppo.tools.experiments.pool import LOG, MACHINE_FAULT, Display, Job, Outcome, Pool
from lit_ppo.tools.experiments.pruning import STAGES, Pruning
from lit_ppo.tools.experiments.results import has_finished, result_of
from lit_ppo.tools.experiments.study import Study

PRUNING = f"{Pruning.__module__}.{Pruning.__name__}"
MAX_KILLS = 3  # a killed trial is resumed, but not for ever, since it may be running out of memory
MAX_FAILURES = 10  # with none completed, the fault is more likely in the env or the machine than in the trials


def search(study: Study, trials: int, pool: Pool, make_job: Callable[[Variant, Path], Job]) -> set[int]:
    """Train until the study has that many trials and this folder's have ended. Return those that paused."""
    running: dict[Job, FrozenTrial] = {}
    paused: set[int] = set()
    kills: Counter[int] = Counter()
    failures = 0
    with Display("trials", max(trials, len(study.trials())), study.ended()) as display:
        while True:
            while pool.has_room and (trial := study.take(trials, paused)):
                job = make_job(study.variant(trial), study.run_folder(trial))
                callback = {"class_path": PRUNING, "init_args": {"cutoffs": trial.user_attrs["cutoffs"]}}
                job.arguments.append(f"--trainer.callbacks+={json.dumps(callback)}")
                running[job] = trial
                pool.start(job)
            if len(study.trials()) >= trials and {trial.number for trial in study.unfinished_here()} <= paused:
                return paused
            for outcome in pool.wait():
                trial = running.pop(outcome.job)
                if outcome.code == MACHINE_FAULT:  # it says nothing of the trial's settings
                    raise TrainingError(
                        f"Trial {trial.number} was stopped: {outcome.reason}\n"
                        "Once that is mended, run the command again."
                    )
                kills[trial.number] += outcome.was_killed
                if not outcome.code and not has_finished(outcome.job.folder):
                    paused.add(trial.number)
                elif not outcome.was_killed or kills[trial.number] == MAX_KILLS:
                    trial = _record(study, trial, outcome)
                    failures += trial.state == TrialState.FAIL
                    display.ended(f"Trial {trial.number} {_how_it_ended(trial, outcome)}", study.ended())
                study.release(trial)
            if failures >= MAX_FAILURES and not study.trials(TrialState.COMPLETE):
                raise TrainingError(f"{failures} trials have failed and none has completed, so the search stops.")
            display.update(pool.running)


def _record(study: Study, trial: FrozenTrial, outcome: Outcome) -> FrozenTrial:
    """Store the trial's score, unless it cannot be compared with the others'."""
    if outcome.code:
        return study.record(trial, None)
    metadata = RunFolder(outcome.job.folder).metadata()
    if advice := metadata.get("needs_a_team"):
        raise no_score_for_rivals(advice)
    provenance = Provenance.read(metadata)
    try:
        study.check_source(provenance.source)
    except BadInput:
        study.record(trial, None)
        raise
    is_mixed = any(change["key"].startswith(f"{SOURCE}.") for change in provenance.changes)
    return study.record(trial, None if is_mixed else result_of(outcome.job.folder))


def no_score_for_rivals(advice: str) -> BadInput:
    return BadInput(f"There is no score to tune for. {advice}")


def _how_it_ended(trial: FrozenTrial, outcome: Outcome) -> str:
    if trial.state == TrialState.FAIL:
        reason = outcome.reason if outcome.code else "It was never evaluated, or its code was edited on the way."
        return f"failed: {reason} See {outcome.job.folder / LOG}"
    if trial.state == TrialState.PRUNED:
        return f"was pruned at {max(trial.intermediate_values) / STAGES:.0%}, with {short(trial.values[0])}."
    excess = f", with a cost {short(over)} over its limit" if (over := trial.constraints["cost"]) else ""
    return f"scored {short(trial.values[0])}{excess}."
