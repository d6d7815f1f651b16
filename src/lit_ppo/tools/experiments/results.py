"""Reading runs from their folders: what each scored, whether a sweep may reuse it, and which finalist wins."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.runs.storage.files import write_output
from lit_ppo.runs.storage.provenance import ALL_CALLBACKS, IMMATERIAL, SOURCE, comparable, file_hash
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.yaml_files import read_config, to_yaml
from lit_ppo.support.sharing import shareable_setting
from lit_ppo.support.trees import differs
from lit_ppo.tools.experiments.pruning import Scores, stage_of
from lit_ppo.tools.report.intervals import estimate, mean
from lit_ppo.tools.report.runs import EARLIER, Run

RETURN, COST, LIMIT = "eval/return", "eval/cost", "lagrangian/cost_limit"

UNSET = "not set"

KEYS_OF_ONE_RUN = {"seed_everything", "run_dir", "wandb.group", "wandb.name"}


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


def earlier_runs(folder: Path) -> list[Path]:
    return [path.parent for path in sorted(folder.glob("*/config.yaml")) if path.parent.name.isdecimal()]


def mismatch(run: Run, wanted: dict[str, Any], given: set[str], starts_at: int) -> str | None:
    """Say how the run differs from a new one with the `wanted` config, if it does.

    Args:
        given: The keys that the command sets. For any other, an older run keeps the default that it had.
        starts_at: The step that the sweep's runs start from, which is 0 unless they fork a checkpoint.
    """
    if edited := run.provenance.edited():
        return f"was trained before {next(iter(edited))} was edited"
    for path, found in run.provenance.files.items():
        if file_hash(path) not in (None, found):
            return f"started from {path} before that was replaced"
    if changes := [change for change in run.provenance.changes if change["until"] > starts_at]:
        return f"had its {changes[0]['key']} changed at step {changes[0]['until']:,}"
    saved = {key: value for key, value in run.config.items() if not key.startswith((f"{SOURCE}.", EARLIER))}
    now = comparable(wanted) | {key: value for key, value in run.provenance.old_defaults.items() if key not in given}
    for key in now | {key: None for key in saved if "." in key and key.rpartition(".")[0] in now}:
        old, new = saved.get(key, UNSET), now.get(key, UNSET)
        is_set_by_a_subclass = key in ("data.env", "data.total_steps") and new is UNSET
        matters = key == ALL_CALLBACKS or not IMMATERIAL.fullmatch(key)  # one may have stopped the run early
        if matters and differs(old, new) and not is_set_by_a_subclass:
            old, new = (shareable_setting(key, value, is_message=True) for value in (old, new))
            return f"has {key} {old}, not {new}"
    return None


def start_afresh(path: Path) -> None:
    """Move a run out of the way of a new one in its folder."""
    folder = RunFolder(path)
    with folder.locked():
        folder.retire([*folder.replaceable, folder.identity_file])


@dataclass
class Finalist:
    folder: Path
    seeds: Sequence[int]
    scores: list[float]  # of the runs that did not fail
    excess: float  # by how much they were over a cost limit, on average
    margin: float | None = None  # in a game, its mean margin over the other finalists

    @classmethod
    def read(cls, folder: Path, seeds: Sequence[int], failed: Container[Path]) -> "Finalist":
        results = [result_of(folder / str(seed)) for seed in seeds if folder / str(seed) not in failed]
        scores = [result.score for result in results if result.score is not None]
        return cls(folder, seeds, scores, sum(result.excess for result in results) / len(seeds))

    @property
    def is_whole(self) -> bool:
        return len(self.scores) == len(self.seeds)

    def rank(self) -> tuple[float, float]:
        return -self.excess, fmean(self.scores) if self.margin is None else self.margin

    def __str__(self) -> str:
        if not self.is_whole:
            return f"{self.folder.name}: failed on {len(self.seeds) - len(self.scores)} of {len(self.seeds)} seeds"
        excess = f", with a cost {self.excess:.3g} over its limit" if self.excess else ""
        margin = "" if self.margin is None else f", and a margin of {self.margin:+.3g} over the other finalists"
        return f"{self.folder.name}: {estimate(np.array(self.scores), mean)}{excess}{margin}"


def write_best(path: Path, winner: Finalist, start: Finalist, keys: set[str]) -> None:
    """Write those `keys` of the config that the winner was trained with. The others have their defaults."""
    config = _only(read_config(RunFolder(winner.folder / str(winner.seeds[0])).config), keys - KEYS_OF_ONE_RUN)
    header = (
        f"# This is {winner.folder.name}. These are the mean evaluation returns [and 95% intervals] of it and of the\n"
        f"# config that the search started from, on the fresh seeds ({', '.join(map(str, winner.seeds))}):\n"
        f"#   {winner}\n#   {start}\n"
    )
    write_output(path, (header + to_yaml(config)).encode())


def _only(tree: dict[str, Any], keys: set[str], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, node in tree.items():
        if f"{prefix}{name}" in keys:
            kept[name] = node
        elif isinstance(node, dict) and (inner := _only(node, keys, f"{prefix}{name}.")):
            kept[name] = inner
    return kept
