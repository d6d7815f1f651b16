"""Comparing the best trials on fresh seeds, and writing the winner's config."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lit_ppo.runs.storage.outputs import write_output
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.yaml_files import read_config, to_yaml
from lit_ppo.tools.experiments.scores import result_of
from lit_ppo.tools.report.intervals import estimate, mean

KEYS_OF_ONE_RUN = {"seed_everything", "run_dir", "wandb.group", "wandb.name"}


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
