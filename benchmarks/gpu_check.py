"""Check the package on a CUDA GPU in under eight minutes, and write one report. It exits with 1 if a check fails.

python benchmarks/gpu_check.py
python benchmarks/gpu_check.py --device cpu --stages eager --features plain    # a part, with no GPU

It runs the code in src/, which need not be installed, and uses no network. The stages:

  tests     The tests that take a GPU.
  eager     Each feature trains and is evaluated.
  compiled  Each feature does so compiled, and its metrics agree with the eager run's.
  resume    A run that is stopped and resumed equals one that is not. With `compiled`, a compiled one does too.
  speed     The speed table, with no targets, timed after the others. With `compiled`, it has compiled rows too.
"""

import argparse
import csv
import json
import math
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# The seconds from the start at which each stage is stopped. `speed` is timed only once the others have ended.
DEADLINES = {"tests": 290, "eager": 290, "compiled": 290, "resume": 290, "speed": 450}
TEST_SHARES = 6
SPEED_WORKLOADS = {"robot-4096": ["compiled"], "classic": ["compiled", "tensor"], "wide": ["compiled", "tensor"]}
ROUNDING = 2e-3  # relative, or absolute for numbers below 1

EPOCHS = 4
SHORT = f"""--data.num_envs 2 --data.rollout_steps 16 --data.total_steps {EPOCHS * 2 * 16} --data.passes 2
    --data.num_minibatches 2 --model.network.hidden_sizes [8] --evaluation.episodes 2 --evaluation.every_steps 1000
    --evaluation.max_steps 20 --wandb.mode disabled"""
CARTPOLE = "--data.env CartPole-v1 --data.env_kwargs.max_episode_steps 7"
PENDULUM = "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 7"
REPLAY = "--data.replay '{min_size: 1, batch_size: 8, updates: 2, admit: all}'"
ATTENTION = "--model.network.memory '{class_path: attention, init_args: {window: 4}}' --model.network.memory_size 8"
COSTS = "--data.wrappers lit_ppo.envs.wrappers.PayForPosition --model.lagrangian.cost_limit 3"
FEATURES = {
    "plain": CARTPOLE,
    "images": "--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [3,12,12]",
    "masks": "--data.env Taxi-v4 --data.env_kwargs.max_episode_steps 7",
    "tensor-env": "--data.env tensor_env.Pendulum --model.network.head beta --model.anneal_clip true",
    "simulator": "--config overlays/robot --data.env own_simulator.Joints --data.env_kwargs.device DEVICE",
    "lstm": f"{CARTPOLE} --config overlays/lstm --data.chunk_length 4",
    "attention": f"{PENDULUM} {ATTENTION} --data.chunk_length 4 --model.network.head squashed",
    "self-imitation": f"{CARTPOLE} {REPLAY}",
    "signals": f"{CARTPOLE} --model.signals.count count --model.signals.rnd rnd",
    "costs": f"{CARTPOLE} {COSTS}",
    "ewma": f"{PENDULUM} --config overlays/ewma --model.target_kl 0.02 --model.network.head gsde",
    "loss-term": f"{PENDULUM} --model.extra_losses.symmetry '{{observation: torch.neg, action: torch.neg}}'",
    "teams": "--data.env tests.toy_teams.Mixed --data.multi_agent.method mappo",
    "turns": "--data.env tests.toy_games.Brawl --data.self_play.share 0.5",
}
PACKAGES = {"teams": "pettingzoo", "turns": "pettingzoo"}  # what a feature needs beyond the main dependencies
RESUMED = f"{CARTPOLE} {REPLAY} --config overlays/gru --data.chunk_length 4 --trainer.deterministic true"

Rows = list[dict[str, float]]


class Failed(Exception):
    """A check has failed."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


class Result(NamedTuple):
    stage: str
    name: str
    outcome: str  # passed, failed or skipped
    note: str = ""
    output: str = ""  # of a failure


class Checks:
    """Runs the checks, each in processes of its own, and gathers what goes into the report."""

    def __init__(self, device: str, folder: Path, time_factor: float) -> None:
        self.device = device
        self.folder = folder
        self.time_factor = time_factor
        self.started = time.monotonic()
        self.results: list[Result] = []
        self.said_eagerly: set[str] = set()
        self.speed_lines: list[str] = []
        self.rows: dict[tuple[str, str], Rows] = {}  # by stage and feature
        paths = [ROOT / "src", ROOT, ROOT / "examples", *filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))]
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in paths),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the checks already fill the cores
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
        }

    def attempt(self, stage: str, name: str, check: Callable[[], str | None]) -> None:
        """Record the check's result. It returns a note if it has passed, and None if it records its own results."""
        try:
            if (note := check()) is not None:
                self.record(Result(stage, name, "passed", note))
        except Failed as failure:
            self.record(Result(stage, name, "failed", str(failure), failure.output))

    def record(self, result: Result) -> None:
        self.results.append(result)
        print(
            f"{time.monotonic() - self.started:4.0f} s  {result.outcome:7}  {result.stage}: {result.name}", flush=True
        )

    def python(self, stage: str, name: str, words: list[str]) -> str:
        """Run Python until it ends or the stage's time does, and return what it printed."""
        seconds = self.started + self.time_factor * DEADLINES[stage] - time.monotonic()
        if seconds <= 0:
            raise Failed("The stage's time ran out before this could start.")
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, *words], stdout=log, stderr=subprocess.STDOUT, cwd=self.folder, env=self.variables
            )
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                kill_with_children(process)
                code = None
            log.seek(0)
            output = log.read()
        self.said_eagerly.update(
            f"{stage}, {name}: {line.strip()}" for line in output.splitlines() if "eagerly" in line and stage != "tests"
        )
        if code != 0:
            raise Failed("The stage's time ran out." if code is None else f"It exited with {code}.", output)
        return output

    def fit(self, stage: str, name: str, options: str, run: Path) -> Rows:
        self.python(stage, name, ["-m", "lit_ppo", "fit", *shlex.split(options)])
        with (run / "metrics.csv").open() as file:
            return [
                {column: float(cell) for column, cell in row.items() if cell and not column.startswith("time/")}
                for row in csv.DictReader(file)
            ]

    def new_run(self, stage: str, name: str, options: str, compiles: bool, run: Path) -> Rows:
        options = f"{options.replace('DEVICE', self.device)} {SHORT} --trainer.accelerator {self.device}"
        options += f" --model.compile {'true' if compiles else 'false'} --run_dir {shlex.quote(str(run))}"
        return self.fit(stage, name, options, run)

    def train(self, stage: str, feature: str) -> str | None:
        rows = self.new_run(stage, feature, FEATURES[feature], stage == "compiled", self.folder / stage / feature)
        losses = [value for row in rows for column, value in row.items() if "loss/" in column]
        if "eval/return" not in rows[-1] or not all(math.isfinite(loss) for loss in losses):
            raise Failed("The run has no evaluation, or a loss that is not finite.", str(rows))
        self.rows[stage, feature] = rows
        return "" if stage == "eager" else None  # `compare` has the last word on a compiled run

    def compare(self, feature: str) -> str:
        if ("eager", feature) not in self.rows:
            raise Failed("It trained, but there is no eager run to compare with.")
        return check_agreement(self.rows["compiled", feature], self.rows["eager", feature], ROUNDING)

    def resume(self, name: str) -> str:
        whole, resumed = self.folder / "resume" / name / "whole", self.folder / "resume" / name / "resumed"
        expected = self.new_run("resume", name, RESUMED, name == "compiled", whole)
        self.new_run("resume", name, f"{RESUMED} --trainer.max_epochs {EPOCHS // 2}", name == "compiled", resumed)
        checkpoint = shlex.quote(str(resumed / "checkpoints/last.ckpt"))
        rows = self.fit("resume", name, f"--ckpt_path {checkpoint} --trainer.max_epochs -1", resumed)
        return check_agreement(rows, expected, rounding=0)

    def test(self, share: int, options: list[str]) -> None:
        words = [str(ROOT / "benchmarks/parts/device_tests.py"), self.device, str(share), str(TEST_SHARES), *options]
        try:
            self._record_tests(self.python("tests", "", [*words, f"--basetemp={self.folder / f'tests-{share}'}"]))
        except Failed as failure:
            self._record_tests(failure.output)
            raise

    def compile_for_speed(self, workload: str, contender: str, core: int) -> None:
        """Fill the cache, in the time of the stage `compiled`. A failure is left for the timed run to report."""
        with suppress(Failed):
            self.python("compiled", workload, [*self._speed_words(workload, contender, turns=1), f"--core={core}"])

    def time_workload(self, workload: str, contenders: str) -> str:
        try:
            self._record_speed(self.python("speed", workload, self._speed_words(workload, contenders, turns=5)))
        except Failed as failure:
            self._record_speed(failure.output)
            raise
        return ""

    def _record_tests(self, output: str) -> None:
        for line in output.splitlines():
            if line.startswith("result ["):
                name, outcome, reason = json.loads(line.removeprefix("result"))
                note, details = (reason, "") if outcome == "skipped" else ("", reason)
                self.record(Result("tests", name, outcome, note, details))

    def _record_speed(self, output: str) -> None:
        table_and_notes = [line for line in output.splitlines() if line.startswith(("|", "- "))]
        self.speed_lines += [line for line in table_and_notes if line not in self.speed_lines]  # one header

    def _speed_words(self, workload: str, contenders: str, turns: int) -> list[str]:
        options = f"{workload} --only {contenders} --turns {turns} --seconds 0.3 --device {self.device} --no-targets"
        return [str(ROOT / "benchmarks/speed.py"), *options.split(), "--cache", str(self.folder / "speed-cache")]


def kill_with_children(process: subprocess.Popen) -> None:
    """Its children may have process groups of their own."""
    import psutil

    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def check_agreement(rows: Rows, expected: Rows, rounding: float) -> str:
    """Fail unless two runs' metrics agree, and return a note on how closely they do."""
    if [row.keys() for row in rows] != [row.keys() for row in expected]:
        raise Failed("The runs have different rows or columns.", f"{rows}\n{expected}")
    largest = 0.0
    for epoch, (row, wanted) in enumerate(zip(rows, expected, strict=True), start=1):
        for column, value in row.items():
            if value == wanted[column] or (math.isnan(value) and math.isnan(wanted[column])):
                continue
            difference = abs(value - wanted[column]) / max(abs(wanted[column]), 1)
            if not difference <= rounding:  # also if it is NaN
                raise Failed(f"In epoch {epoch}, {column} is {value}, and should be {wanted[column]}.")
            largest = max(largest, difference)
    return f"The metrics differ by at most {largest:.1g}." if largest else "The metrics are equal."


def run_stages(checks: Checks, arguments: argparse.Namespace) -> None:
    stages = arguments.stages
    jobs: list[tuple[str, str, Callable[[], str | None]]] = []  # the longest come first
    if "resume" in stages:
        names = ("compiled", "eager") if "compiled" in stages else ("eager",)
        jobs += [("resume", name, partial(checks.resume, name)) for name in names]
    if "tests" in stages:
        if missing := [package for package in ("pytest", "hypothesis") if find_spec(package) is None]:
            checks.record(Result("tests", "all", "skipped", f"{missing[0]} is not installed"))
        else:
            options = ["-k", arguments.tests]
            jobs += [("tests", f"share {i + 1}", partial(checks.test, i, options)) for i in range(TEST_SHARES)]
    # The eager runs are short, and come before the compiled ones that are compared with them.
    for stage in ("eager", "compiled"):
        if stage in stages or "compiled" in stages:
            for feature in arguments.features:
                if feature in PACKAGES and find_spec(PACKAGES[feature]) is None:
                    checks.record(Result(stage, feature, "skipped", f"{PACKAGES[feature]} is not installed"))
                else:
                    jobs.append((stage, feature, partial(checks.train, stage, feature)))
    cores = sorted(os.sched_getaffinity(0))
    if "speed" in stages and "compiled" in stages:
        pairs = [(workload, contender) for workload, contenders in SPEED_WORKLOADS.items() for contender in contenders]
        for pair, core in zip(pairs, cycle(cores)):  # `speed.py` would put them all on the last core
            jobs.append(("speed", pair[0], partial(checks.compile_for_speed, *pair, core)))

    with ThreadPoolExecutor(arguments.jobs or len(cores)) as pool:
        list(pool.map(lambda job: checks.attempt(*job), jobs))
    for stage, feature in list(checks.rows):
        if stage == "compiled":
            checks.attempt(stage, feature, partial(checks.compare, feature))
    if "speed" in stages:
        contenders = "sb3 rsl_rl eager compiled tensor" if "compiled" in stages else "sb3 rsl_rl eager"
        for workload in SPEED_WORKLOADS:
            checks.attempt("speed", workload, partial(checks.time_workload, workload, contenders))


def report(checks: Checks, machine: str) -> str:
    results = sorted(checks.results, key=lambda result: (list(DEADLINES).index(result.stage), result.name))
    outcomes = [result.outcome for result in results]
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("passed", "failed", "skipped"))
    lines = [f"# GPU check: {'failed' if 'failed' in outcomes else 'passed'}", "", machine, ""]
    lines += [f"{counts}, in {time.monotonic() - checks.started:.0f} s.", ""]
    lines += ["| Stage | Check | Result | Note |", "|---|---|---|---|"]
    if tests := sum(result.stage == "tests" and result.outcome == "passed" for result in results):
        lines.append(f"| tests | {tests} of them | passed | |")
    for result in results:
        if (result.stage, result.outcome) != ("tests", "passed"):
            lines.append(f"| {result.stage} | {result.name} | {result.outcome} | {result.note} |")
    if checks.said_eagerly:
        lines += ["", "## Left to run eagerly", "", *(f"- {line}" for line in sorted(checks.said_eagerly))]
    if checks.speed_lines:
        table = [line for line in checks.speed_lines if line.startswith("|")]
        lines += ["", "## Speed", "", *table, "", *(line for line in checks.speed_lines if line not in table)]
    for result in results:
        if result.output:
            lines += ["", f"## {result.stage}: {result.name}", "", "```", *result.output.splitlines()[-60:], "```"]
    return "\n".join(lines) + "\n"


def describe_machine(device: str) -> str:
    """Return a line for the report, or exit if the checks cannot run here."""
    sys.path.insert(0, str(ROOT / "src"))
    try:
        import torch

        if device == "cuda" and not torch.cuda.is_available():
            sys.exit("torch finds no CUDA GPU. To try the checks without one, give --device cpu.")
        import_module("lit_ppo.cli.fit")
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} lacks {error.name}, which the main dependencies in pyproject.toml include.")
    card = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if device == "cuda" else "The CPU, and no GPU"
    cores = len(os.sched_getaffinity(0))
    return f"{card}. torch {torch.__version__}, Python {platform.python_version()}, {cores} cores."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--stages", nargs="+", choices=DEADLINES, default=list(DEADLINES))
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES), metavar="FEATURE")
    parser.add_argument("--tests", default="", help="Run only the tests that match this, as pytest's -k.")
    parser.add_argument("--jobs", type=int, help="How many checks run at a time. By default one for each core.")
    parser.add_argument("--time-factor", type=float, default=1, help="Multiplies each stage's time, for few cores.")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"))
    parser.epilog = f"The features: {', '.join(FEATURES)}"
    arguments = parser.parse_args()
    machine = describe_machine(arguments.device)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        checks = Checks(arguments.device, Path(folder), arguments.time_factor)
        run_stages(checks, arguments)
    arguments.report.write_text(text := report(checks, machine))
    print(f"\n{text.partition('## ')[0]}The whole report is in {arguments.report}.")
    return int(any(result.outcome == "failed" for result in checks.results))


if __name__ == "__main__":
    sys.exit(main())
