"""Train the presets, and score each run's last policy on 100 of `test`'s episodes. All of them take many hours."""

import math
import sys
from statistics import fmean
from typing import NamedTuple

from parts.table import interval, main, number, size
from parts.training import Bench, tested

EPISODES = 100
FIRST_SEED = 31  # move it on when a preset is retuned, so that no score is one that chose its settings


class Preset(NamedTuple):
    seed_count: int
    least_mean: float = -math.inf  # a lower mean fails this script
    cleanrl: str = ""
    zoo: str = ""

    @property
    def seeds(self) -> range:
        return range(FIRST_SEED, FIRST_SEED + self.seed_count)


PRESETS = {
    "cartpole": Preset(10, 495, "490 (500k)", "500"),
    "cartpole_memory": Preset(10, 495, zoo="500"),
    "pendulum": Preset(10, -172, zoo="-172"),
    "acrobot": Preset(10, -80, "-86", "-74 (1M)"),
    "taxi": Preset(10),
    "doorkey": Preset(10, 0.96, zoo="0.96"),
    "lunarlander": Preset(10, 250, zoo="242"),
    "hopper": Preset(5, 2400, "2383", "2410"),
    "ant": Preset(5, 3000, zoo="1327"),
    "swimmer": Preset(5, zoo="282"),
    "speaker_listener": Preset(5, -17),
    "spread": Preset(5),
    "pong": Preset(1, cleanrl="20.4", zoo="21.0"),
}
too_low: list[str] = []


def measure(name: str, bench: Bench) -> list[str]:
    preset = PRESETS[name]
    runs = bench.train(f"--config {name}", preset.seeds)
    scores = [tested(run, EPISODES)["return"] for run in runs]
    if fmean(scores) < preset.least_mean:
        too_low.append(name)
    return [*size(runs), interval(scores), number(min(scores)), preset.cleanrl, preset.zoo]


if __name__ == "__main__":
    main(__file__, ["Preset", "Steps", "Seeds", "Score", "Worst seed", "CleanRL", "RL Zoo"], PRESETS, measure)
    sys.exit(f"The mean score is too low for: {', '.join(too_low)}" if too_low else None)
