"""What a run scored, read from its folder."""

from pathlib import Path
from typing import NamedTuple

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.tools.experiments.pruning import Scores, stage_of
from lit_ppo.tools.report.runs import Run

RETURN, COST, LIMIT = "eval/return", "eval/cost", "lagrangian/cost_limit"


class Result(NamedTuple):
    score: float | None  # the last evaluation's return
    by_stage: Scores
    excess: float  # by how much its cost is over the limit, if there is one


def has_finished(path: Path) -> bool:
    """Tell a run that is over from one that exited with 0 because it paused."""
    return RunFolder(path).config.exists() and Run.read(path, []).is_finished


def result_of(path: Path) -> Result:
    run = Run.read(path, [RETURN, COST, LIMIT])
    by_stage = Scores()
    steps, scores = (values.tolist() for values in run.series(RETURN))
    for step, score in zip(steps, scores, strict=True):
        by_stage.setdefault(stage_of(step, run.config["data.total_steps"]), score)
    costs, limits = (run.series(name)[1] for name in (COST, LIMIT))
    is_over = len(costs) and len(limits) and not within_limit(costs[-1], limits[-1])
    return Result(scores[-1] if scores else None, by_stage, float(costs[-1] - limits[-1]) if is_over else 0.0)
