"""The figures of the work around training. It needs the dev extra.

python benchmarks/workflows.py gail    # how near `gail` comes to its expert
python benchmarks/workflows.py times   # each feature at its usual size and at ten times that, on an idle machine
"""

import contextlib
import io
import shlex
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import parser_of, read, sweep, train
from defaults_peer import EPISODES, random_return

from lit_ppo import cli

# Each env's steps for the expert and for `gail`.
IMITATED = {
    "envpool:Pendulum-v1": (100_000, 100_000),
    "envpool:Acrobot-v1": (200_000, 100_000),
    "envpool:Hopper-v5": (500_000, 500_000),
    "envpool:LunarLander-v3": (400_000, 300_000),
}
EXPERT_SEED, DEMONSTRATIONS, SEEDS = 100, 5, 5
EAGER = "--model.compile false --data.env Pendulum-v1"
EPOCHS = 6


def command(words: str) -> float:
    """Run a command in this process, and return its seconds."""
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(shlex.split(words)):
            raise RuntimeError(f"This failed: {words}")
    return time.perf_counter() - started


def record(run: Path, episodes: int, folder: Path) -> None:
    if not folder.exists():
        command(f"test --ckpt_path {run}/checkpoints/last.ckpt --episodes {episodes} --record {folder}")


def imitating(demonstrations: Path) -> list[str]:
    return ["--data.reward_weight=0", f"--model.signals.gail.init_args.demonstrations={demonstrations}"]


def gail(folder: Path, jobs: int) -> None:
    print("| Env | Steps | Random | Expert | Each seed | Of the way to the expert |\n|---|---|---|---|---|---|")
    for env, (expert_steps, steps) in IMITATED.items():
        place = folder / env.rpartition(":")[2]
        scored = [f"--data.env={env}", f"--evaluation.episodes={5 * EPISODES}", "--evaluation.every_steps=1000000000"]
        (expert,) = sweep(place / "expert", [*scored, f"--data.total_steps={expert_steps}"], 1, 1, EXPERT_SEED)
        record(expert, DEMONSTRATIONS, place / "demos")
        runs = sweep(place / "gail", [*scored, f"--data.total_steps={steps}", *imitating(place / "demos")], SEEDS, jobs)
        best, *scores = (read(run)["eval/return"][-1] for run in (expert, *runs))
        worst = random_return(env)
        shares = ", ".join(f"{(score - worst) / (best - worst):.0%}" for score in scores)
        cells = [env, f"{steps // 1000}k", f"{worst:.0f}", f"{best:.0f}", ", ".join(f"{score:.0f}" for score in scores)]
        print(f"| {' | '.join(cells)} | {shares} |", flush=True)


def epoch_seconds(folder: Path, options: str, column: str = "time/seconds") -> float:
    """Return the median over some epochs, after the first."""
    with TemporaryDirectory(dir=folder) as run:
        train(shlex.split(f"{options} --data.total_steps 1e9 --trainer.max_epochs {EPOCHS} --run_dir {run}"))
        values = read(Path(run))[column]
    return float(np.median(np.diff(values) if column == "time/seconds" else values[1:]))


def times(folder: Path, jobs: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print("| Work | Usual size | Ten times that |\n|---|---|---|")
    with TemporaryDirectory(dir=folder) as scratch:
        columns = [_times_at(scale, Path(scratch, str(scale))) for scale in (1, 10)]
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


def _times_at(scale: int, folder: Path) -> dict[str, str]:
    folder.mkdir()
    plain = f"{EAGER} --data.num_envs {16 * scale}"
    base = epoch_seconds(folder, plain)
    tasks = {f"g{index}": {"env_kwargs": {"g": 5 + index / scale}} for index in range(4 * scale)}
    width = round(128 * scale**0.5)
    run = folder / "run"
    network = (
        f"--config overlays/lstm --model.network.memory_size {width // 2} --model.network.hidden_sizes {width},{width}"
    )
    train(shlex.split(f"{EAGER} {network} --data.total_steps 1 --run_dir {run}"))
    record(run, DEMONSTRATIONS * scale, folder / "demos")
    added = {
        "tasks": f'--data.tasks "{tasks}"',
        "gail": shlex.join(imitating(folder / "demos")),
        "tensorboard": "--config overlays/tensorboard",
        "mlflow": "--config overlays/mlflow",
    }
    cells = {name: f"{epoch_seconds(folder, f'{plain} {more}') / base:.2f}x" for name, more in added.items()}

    images = f"--model.compile false --data.env envpool:Pong-v5 --data.num_envs {2 * scale} --data.rollout_steps 32"
    thawed, frozen = (
        epoch_seconds(folder, f"{images} --model.network.shared true {more}", "time/update")
        for more in ("", "--model.freeze actor.encoder")
    )
    cells["frozen encoder"] = f"{frozen / thawed:.2f}x"
    for kind, suffix in {"onnx": "onnx", "pt2": "pt2", "torchscript": "pt"}.items():
        options = f"--ckpt_path {run}/checkpoints/last.ckpt --format {kind} --output {folder}/policy.{suffix}"
        cells[kind] = f"{command(f'export {options}'):.1f} s"
    return cells


def main() -> None:
    parts = {"gail": gail, "times": times}
    options = parser_of(__doc__, "runs/workflows", parts).parse_args()
    for name in options.names:
        parts[name](options.folder, options.jobs)


if __name__ == "__main__":
    main()
