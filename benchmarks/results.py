"""Train the presets with `sweep`, score them with `test`, and rewrite their rows and curves in docs/. All of them take
several hours on two cores. Finished runs are kept, so it can be stopped and started again.

python benchmarks/results.py                 # all presets in the table
python benchmarks/results.py hopper taxi     # only these
"""

import contextlib
import io
import math
import re
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from common import parser_of, read, sweep
from listener import scripted_score
from PIL import Image, ImageDraw
from scores import COLUMNS, DOCS, EPISODES, by_preset, cells, markdown, replace_table, scores_of, update_csv

from lit_ppo import cli


class Preset(NamedTuple):
    seeds: range  # move them on when a preset is retuned, so that its score is never one that chose its settings
    least_mean: float | None = None  # a lower mean fails this script
    threshold: float | None = None  # the `reward_threshold` that Gymnasium registers for the env
    cleanrl: str = ""
    zoo: str = ""


PRESETS = {
    "cartpole": Preset(range(11, 21), 495, 475, "490 (500k)", "500"),
    "cartpole_memory": Preset(range(21, 31), 495, 475, zoo="500"),
    "pendulum": Preset(range(21, 31), -172, zoo="-172"),
    "acrobot": Preset(range(11, 21), -80, -100, "-86", "-74 (1M)"),
    "doorkey": Preset(range(11, 21), 0.96, zoo="0.96"),
    "lunarlander": Preset(range(21, 31), 250, 200, zoo="242"),
    "hopper": Preset(range(21, 26), 2400, 3800, "2383", "2410"),
    "halfcheetah": Preset(range(21, 26), 5000, 4800, "1443", "5819"),
    "walker2d": Preset(range(21, 26), 3000, cleanrl="2288", zoo="3479"),
    "ant": Preset(range(21, 26), 3000, 6000, zoo="1327"),
    "speaker_listener": Preset(range(21, 26)),  # its least mean follows from the scripted listener's score
    "spread": Preset(range(21, 26)),
    "taxi": Preset(range(11, 21), threshold=8),
}
BEHIND_THE_LISTENER = 2
IN_THE_README = ("lunarlander", "hopper", "halfcheetah")


def score(run: Path) -> dict:
    """Score a run on episodes of its own seed. The score is kept beside the checkpoint, until that changes."""
    preset, seed = run.parent.name, run.name
    checkpoint, kept = run / "checkpoints" / "last.ckpt", run / "test.txt"
    if not kept.exists() or kept.stat().st_mtime < checkpoint.stat().st_mtime or "mean" not in kept.read_text():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if cli.main(["test", f"--ckpt_path={checkpoint}", f"--episodes={EPISODES}", f"--seed={seed}"]):
                raise RuntimeError(f"test failed on {checkpoint}")
        kept.write_text(printed.getvalue())
    mean = float(re.search(r"return +mean ([^ ,]+)", kept.read_text())[1])
    print(f"{preset}, seed {seed}: {mean:g}", flush=True)
    return {"preset": preset, "seed": int(seed), "steps": int(read(run)["env_steps"][-1]), "score": mean}


def table(rows: dict[str, list[dict]]) -> str:
    lines = []
    for name, own in rows.items():
        preset, solved = PRESETS[name], ""
        if preset.threshold is not None:
            solved = f"{sum(each >= preset.threshold for each in scores_of(own))} of {len(own)} ({preset.threshold})"
        lines.append([f"`{name}`", *cells(own), solved, preset.cleanrl, preset.zoo])
    return markdown(["Preset", *COLUMNS, "Solved (threshold)", "CleanRL", "RL Zoo"], lines)


def falls_short(name: str, rows: list[dict]) -> bool:
    least = PRESETS[name].least_mean
    if name == "speaker_listener":
        least = fmean(scripted_score(row["seed"], EPISODES) for row in rows) - BEHIND_THE_LISTENER
    return least is not None and fmean(scores_of(rows)) < least


def save_curve(runs: Path) -> None:
    """Take the curve from the sweep's report, and add the preset's name, since two presets may have one env."""
    picture = Image.open(runs / "curves.png").convert("RGB")
    ImageDraw.Draw(picture).text((20, picture.height - 28), runs.name, "black", anchor="ls", font_size=26)
    picture.reduce(2).save(DOCS / "curves" / f"{runs.name}.png", optimize=True)


def tile_curves(names: list[str], columns: int, file: str) -> None:
    pictures = [Image.open(DOCS / "curves" / f"{name}.png") for name in names]
    width, height = (max(sizes) for sizes in zip(*(picture.size for picture in pictures), strict=True))
    sheet = Image.new("RGB", (width * columns, height * math.ceil(len(pictures) / columns)), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    sheet.save(DOCS / file, optimize=True)


def main() -> None:
    arguments = parser_of(__doc__, "runs/results", PRESETS).parse_args()
    new = []
    for name in arguments.names:
        seeds = PRESETS[name].seeds
        new += map(score, sweep(arguments.folder / name, [f"--config={name}"], len(seeds), arguments.jobs, seeds[0]))
        save_curve(arguments.folder / name)
    rows = update_csv("results.csv", new, list(PRESETS))
    tile_curves(list(rows), 4, "results.png")
    tile_curves(list(IN_THE_README), 3, "headline.png")
    replace_table("results.py", table(rows))
    print(table(rows))
    short = [name for name, own in by_preset(new).items() if falls_short(name, own)]
    sys.exit(f"The mean score is too low for: {', '.join(short)}" if short else None)


if __name__ == "__main__":
    main()
