"""Train the presets with `sweep`, score them with `test`, and draw their curves with `report`. It takes an hour or two
on two cores, and goes on from where it was stopped.

python benchmarks/results.py                 # and rewrite the table, the curves and the CSV in docs/
python benchmarks/results.py hopper taxi     # only print these
"""

import argparse
import contextlib
import csv
import io
import math
import re
import sys
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from common import read, sweep
from listener import scripted_score
from PIL import Image, ImageDraw

from lit_ppo import cli

DOCS = Path(__file__).parents[1] / "docs"
EPISODES = 100
MARK = "<!-- make results -->"


class Preset(NamedTuple):
    seeds: int
    target: float | None = None
    cleanrl: str = ""
    zoo: str = ""
    first_seed: int = 11  # move it on when a preset is retuned, so that its score is never one that chose it


PRESETS = {
    "cartpole": Preset(10, 495, "490 (500k)", "500"),
    "cartpole_memory": Preset(10, 495, zoo="500", first_seed=21),
    "pendulum": Preset(10, -172, zoo="-172", first_seed=21),
    "acrobot": Preset(10, -80, "-86", "-74 (1M)"),
    "doorkey": Preset(10, 0.96, zoo="0.96"),
    "lunarlander": Preset(3, 250, zoo="242"),
    "hopper": Preset(3, 2400, "2383", "2410"),
    "halfcheetah": Preset(3, 4000, "1443", "5819"),
    "speaker_listener": Preset(3, first_seed=21),  # its target follows from the scripted listener's score
    "taxi": Preset(10),
}
BEHIND_THE_LISTENER = 2
IN_THE_README = ("lunarlander", "hopper", "halfcheetah")


def score(run: Path) -> dict:
    """Each seed has its own episodes. A score is kept beside the checkpoint, until that changes."""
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


def table(rows: list[dict]) -> tuple[str, list[str]]:
    """In Markdown, and the presets that fell short."""
    lines, missed = (
        [
            "| Preset | Steps | Seeds | Mean ± standard error | Worst seed | To reach | CleanRL | RL Zoo |",
            "|---" * 8 + "|",
        ],
        [],
    )
    for name in dict.fromkeys(row["preset"] for row in rows):
        own, preset = [row for row in rows if row["preset"] == name], PRESETS[name]
        scores, target = [row["score"] for row in own], preset.target
        if name == "speaker_listener":
            target = fmean(scripted_score(row["seed"], EPISODES) for row in own) - BEHIND_THE_LISTENER
        goal = "" if target is None else f"{target:.4g}"
        if target is not None and fmean(scores) < target:
            missed.append(name)
            goal += " (missed)"
        mean = f"{fmean(scores):.4g} ± {float(f'{stdev(scores) / len(scores) ** 0.5:.2g}'):g}"
        cells = [f"`{name}`", f"{own[0]['steps'] / 1000:.0f}k", len(own), mean, f"{min(scores):.4g}", goal]
        cells += [preset.cleanrl, preset.zoo]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines), missed


def curve(runs: Path) -> Image.Image:
    """From the sweep's report, with the preset's name, since two presets may have one env."""
    picture = Image.open(runs / "curves.png").convert("RGB")
    ImageDraw.Draw(picture).text((20, picture.height - 28), runs.name, "black", anchor="ls", font_size=26)
    return picture


def tiled(pictures: list[Image.Image], columns: int) -> Image.Image:
    width, height = pictures[0].size
    sheet = Image.new("RGB", (width * columns, height * math.ceil(len(pictures) / columns)), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet.reduce(2)


def write_docs(rows: list[dict], text: str, folder: Path) -> None:
    with (DOCS / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    curves = {name: curve(folder / name) for name in PRESETS}
    tiled(list(curves.values()), columns=4).save(DOCS / "results.png", optimize=True)
    tiled([curves[name] for name in IN_THE_README], columns=3).save(DOCS / "headline.png", optimize=True)
    before, _, after = (DOCS / "results.md").read_text().split(MARK)
    (DOCS / "results.md").write_text(f"{before}{MARK}\n{text}\n{MARK}{after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="*", help=", ".join(PRESETS))
    parser.add_argument("--folder", type=Path, default=Path("runs/results"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.presets) - PRESETS.keys():
        parser.error(f"the table has no preset called {unknown.pop()}")

    runs = []
    for name in arguments.presets or PRESETS:
        own = PRESETS[name]
        runs += sweep(arguments.folder / name, [f"--config={name}"], own.seeds, arguments.jobs, own.first_seed)
    rows = [score(run) for run in runs]
    text, missed = table(rows)
    if not arguments.presets:
        write_docs(rows, text, arguments.folder)
    print(text)
    sys.exit(f"Short of the target: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
