from pathlib import Path

import numpy as np
import torch

from lit_ppo import RolloutSource
from tests import toy_envs
from tests.helpers import TINY, fit, rows

OPTIONS = f"{TINY} --data.rollout_source {__name__}.Looking --evaluation.episodes 0"


class Looking(RolloutSource):
    def metrics(self):
        episodes = self.roller.episodes
        ends = sum(episode.info.get("t", 0) for episode in episodes.recent)
        return {"seen/recent": len(episodes.recent), "seen/total": episodes.total, "seen/ends": ends}


class Wordy(toy_envs.Counter):
    def __init__(self, size):
        super().__init__(length=2)
        self.size = size

    def info(self):
        large = {"frame": np.ones(self.size), "log": {"text": "x" * self.size}, "path": [0.5] * self.size}
        return large | {"t": self.t, "row": torch.zeros(self.size, 2)[0]}


def test_a_rollout_source_sees_the_last_100_episodes_also_after_a_resume():
    options = f"{OPTIONS} --data.env {__name__}.Wordy --data.env_kwargs.size 2000"
    fit(f"{options} --run_dir run --trainer.max_epochs 5")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert [row["seen/total"] for row in rows("run")] == list(range(16, 161, 16))
    assert all(row["seen/recent"] == min(row["seen/total"], 100) == row["seen/ends"] / 2 for row in rows("run"))


def test_they_outlast_a_resume_that_starts_new_episodes():
    fit(f"{OPTIONS} --data.vectorization native --run_dir run --trainer.max_epochs 5")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 6")
    *_, before, after = rows("run")
    assert after["seen/recent"] == after["seen/total"] >= before["seen/recent"] > 3


def test_large_infos_do_not_make_the_checkpoint_large():
    sizes = []
    for each in (1, 20_000):
        fit(f"{OPTIONS} --data.env {__name__}.Wordy --data.env_kwargs.size {each} --run_dir {each}")
        sizes.append(Path(f"{each}/checkpoints/last.ckpt").stat().st_size)
    assert sizes[1] <= sizes[0]
