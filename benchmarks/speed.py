"""Env steps a second, beside Stable-Baselines3, sb3-contrib, SBX, Rejax and rsl_rl. Use an idle Linux machine.

python benchmarks/speed.py                             # all of it, which writes the manual's table
python benchmarks/speed.py classic --only sb3 eager    # a part
python benchmarks/speed.py classic --core 0 & python benchmarks/speed.py wide --core 1

A machine's speed drifts. So all contenders stay alive and take short turns on one core, and each ratio is the median
over turns of speeds that were measured seconds apart. It exits with an error on a missed target.

"Of the limit" is the speed as a share of what the core's arithmetic allows for the networks' matrix products. The
warm-up is what the first two epochs took beyond later ones, with an empty cache and then with a full one.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

from parts.arithmetic import flops_per_step
from parts.contenders import CONTENDERS, WORKLOADS, contenders_for, packages_for

# Times the peer. `compiled` has a Python env, and `tensor` a `TensorEnv`.
TARGETS = {
    "classic": {"compiled": 3.2, "tensor": 9},
    "control": {"compiled": 5, "tensor": 13},
    "wide": {"compiled": 4, "tensor": 5},
    "LSTM": {"compiled": 10, "tensor": 15},
    "images": {"compiled": 2},
    "robot-64": {"compiled": 2},
    "robot-1024": {"compiled": 1.4},
    "robot-4096": {"compiled": 1.4},
}
COLD_SECONDS, CACHED_SECONDS = 60, 8  # the limits on warm-up, except with an LSTM
MOST_MEMORY = 2  # times the peer's
COMPILED = ("compiled", "tensor")
OURS = ("eager", *COMPILED, "two-ranks")
WARM_UP_EPOCHS = 2  # the second may be the first to use compiled code
IN_THE_MANUAL = {
    "eager": "Eager",
    "compiled": "Compiled",
    "tensor": "`TensorEnv`",
    "two-ranks": "Two ranks",
    "sbx": "SBX",
    "rejax": "Rejax",
}
COLUMNS = ["Workload", "Contender", "Steps/s", "Times the peer", "Target", "Of the limit", "Env / act / update, %"]
COLUMNS += ["MiB", "Start, s", "Warm-up, s"]


class Failed(Exception):
    """A contender has ended, or has left a part to run eagerly."""


class Turn(NamedTuple):
    epochs: int
    seconds: float
    peak: float  # MiB, since the process started
    parts: dict[str, float]


class Contender:
    """A process of `parts/contenders.py`, and what it has measured."""

    def __init__(self, workload: str, name: str) -> None:
        self.workload = workload
        self.name = name
        self.ranks = 2 if name == "two-ranks" else 1
        self.cores = self.ranks * WORKLOADS[workload].cores
        self.turns: list[Turn] = []
        self.first_turns: list[Turn] = []  # on an empty cache and then on a full one, if it was started twice

    def start(self, device: str, folder: Path, cache: Path) -> None:
        """Start the process, and let it warm up."""
        cache.mkdir(parents=True, exist_ok=True)
        cores = sorted(os.sched_getaffinity(0))[-self.cores :]
        variables = {
            "OMP_NUM_THREADS": str(WORKLOADS[self.workload].cores),
            "RUN_DIR": str(Path(tempfile.mkdtemp(dir=folder), "run")),
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
            "TMPDIR": str(cache),  # torch keeps its precompiled headers there
        }
        started = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "parts.contenders", self.workload, self.name, device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | variables,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            start_new_session=True,
        )
        self._report()
        self.start_up = time.perf_counter() - started
        self.first_turns.append(self.turn(epochs=WARM_UP_EPOCHS))

    def turn(self, epochs: int = 1, seconds: float = 0) -> Turn:
        with suppress(BrokenPipeError):  # its output then says why it ended
            print(epochs, seconds, file=self.process.stdin, flush=True)
        return self._report()

    def close(self) -> None:
        if self.process.returncode is None:  # or its id may be another process's by now
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def speeds(self) -> list[float]:
        """Return each turn's env steps a second."""
        work = WORKLOADS[self.workload]
        return [self.ranks * work.envs * work.steps * turn.epochs / turn.seconds for turn in self.turns]

    def ratios(self, other: "Contender") -> list[float]:
        """Return how many times as fast as `other` it was, turn by turn."""
        return [ours / theirs for ours, theirs in zip(self.speeds(), other.speeds(), strict=True)]

    def warm_ups(self) -> list[float]:
        """Return the seconds that each start's first epochs took beyond later ones."""
        usual = median(turn.seconds / turn.epochs for turn in self.turns)
        return [max(turn.seconds - turn.epochs * usual, 0) for turn in self.first_turns]

    def _report(self) -> Turn:
        said = []
        for line in self.process.stdout:
            if line.startswith("turn {"):
                return Turn(**json.loads(line.removeprefix("turn")))
            if "eagerly" in line and self.name in COMPILED and self.workload != "LSTM-whole":  # too long to compile
                raise Failed(f"{self.workload}: {self.name} said: {line.strip()}")
            said.append(line)
        raise Failed(f"{self.workload}: {self.name} failed:\n{''.join(said[-40:])}")


def obstacle(contender: Contender) -> str | None:
    """Return why it cannot run here, if it cannot."""
    for package in packages_for(contender.workload, contender.name):
        if find_spec(package) is None:
            return f"{package} is not installed"
    if contender.cores > len(os.sched_getaffinity(0)):
        return f"it needs {contender.cores} cores"
    return None


def race(contenders: list[Contender], arguments: argparse.Namespace) -> tuple[dict[str, Contender], list[str]]:
    """Return those that ran to the end, by name, and why the others did not."""
    running, failures = {}, []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for contender in contenders:
            cache = arguments.cache or folder / contender.name
            stack.enter_context(closing(contender))
            try:
                contender.start(arguments.device, folder, cache)
                if contender.name in COMPILED and not arguments.cache:
                    with closing(Contender(contender.workload, contender.name)) as again:
                        again.start(arguments.device, folder, cache)
                    contender.first_turns += again.first_turns
                running[contender.name] = contender
            except Failed as failure:
                contender.close()
                failures.append(str(failure))
        for _ in range(arguments.turns or WORKLOADS[contenders[0].workload].turns):
            for contender in list(running.values()):
                seconds = 0 if contender.name == "matrices" else arguments.seconds
                try:
                    contender.turns.append(contender.turn(seconds=seconds))
                except Failed as failure:
                    contender.close()
                    del running[contender.name]
                    failures.append(str(failure))
    return running, failures


def row(contender: Contender, peer: Contender | None, limit: float | None) -> list[str]:
    """`limit` is in env steps a second, for one rank."""
    speed = median(contender.speeds())
    ratios = contender.ratios(peer) if peer and peer is not contender else None
    seconds = sum(turn.seconds for turn in contender.turns)
    shares = [sum(turn.parts[part] for turn in contender.turns) / seconds for part in contender.turns[0].parts]
    return [
        contender.workload,
        contender.name,
        f"{speed:,.0f}",
        f"{median(ratios):.2f} ({min(ratios):.1f} to {max(ratios):.1f})" if ratios else "",
        str(TARGETS.get(contender.workload, {}).get(contender.name, "")),
        f"{speed / contender.ranks / limit:.1%}" if limit and contender.name != "env" else "",
        " / ".join(f"{100 * share:.0f}" for share in shares),
        f"{contender.turns[-1].peak:.0f}",
        f"{contender.start_up:.1f}",
        " / ".join(f"{seconds:.1f}" for seconds in contender.warm_ups()),
    ]


def summary(found: dict[str, Contender], peer: Contender) -> list[str]:
    """Return a workload's cells for the manual."""
    ratios = (f"{median(found[name].ratios(peer)):.2f}" if name in found else "" for name in IN_THE_MANUAL)
    return [f"{median(peer.speeds()):,.0f}", *ratios]


def arithmetic_limit(matrices: Contender) -> tuple[float, str]:
    """Return the env steps a second at the best rate that was measured, and a line that says so."""
    work = WORKLOADS[matrices.workload]
    flops = flops_per_step(work.networks, work.passes)
    rate, kernel = max((rate, kernel) for turn in matrices.turns for kernel, rate in turn.parts.items())
    reason = f"{flops / 1e6:,.2f} MFLOP a step at {rate / 1e9:,.0f} GFLOPS, from {kernel}"
    return rate / flops, f"{matrices.workload}: the limit is {rate / flops:,.0f} steps/s, for {reason}."


def misses(contender: Contender, peer: Contender | None) -> list[str]:
    """Return a line for each target and limit that one of ours misses."""
    missed = []
    warm_ups = contender.warm_ups()
    if len(warm_ups) == 2 and not WORKLOADS[contender.workload].has_lstm:
        for seconds, most, cache in zip(warm_ups, (COLD_SECONDS, CACHED_SECONDS), ("an empty", "a full"), strict=True):
            if seconds >= most:
                missed.append(f"warms up in {seconds:.1f} s with {cache} cache, and should in under {most}")
    if peer is not None:
        target = TARGETS.get(contender.workload, {}).get(contender.name, 0)
        if (ratio := median(contender.ratios(peer))) < target:
            missed.append(f"is {ratio:.2f} times as fast as {peer.name}, and should be {target}")
        if (memory := contender.turns[-1].peak / peer.turns[-1].peak) > MOST_MEMORY:
            missed.append(f"takes {memory:.2f} times the memory of {peer.name}, and may take {MOST_MEMORY}")
    return [f"{contender.workload}: {contender.name} {miss}." for miss in missed]


def measure(workload: str, arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Print the workload's rows, and return its notes and its problems."""
    peer_name = WORKLOADS[workload].peer
    contenders, notes, problems = [], [], []
    for name in arguments.only:
        if name not in contenders_for(workload):
            continue
        contender = Contender(workload, name)
        if (reason := obstacle(contender)) is None:
            contenders.append(contender)
        elif arguments.targets and workload in TARGETS and name in (peer_name, *TARGETS[workload]):
            problems.append(f"{workload}: a target is not checked, since {name} cannot run: {reason}.")
        else:
            notes.append(f"{workload}: {name} is left out, since {reason}.")
    if not contenders:
        return notes, problems

    found, failures = race([*contenders, Contender(workload, "matrices")], arguments)
    problems += failures
    limit = None
    if matrices := found.pop("matrices", None):
        limit, note = arithmetic_limit(matrices)
        notes.append(note)
    for contender in found.values():
        print(f"| {' | '.join(row(contender, found.get(peer_name), limit))} |", flush=True)
        if arguments.targets and contender.name in OURS:
            problems += misses(contender, found.get(peer_name))
    is_whole = found.keys() == set(contenders_for(workload)) and not (arguments.turns or arguments.cache)
    if is_whole and arguments.targets and arguments.device == "cpu":
        from parts.table import write_rows  # it needs SciPy, which a GPU check does without

        header = ["Workload", "The peer's steps/s", *IN_THE_MANUAL.values()]
        write_rows("speed.py", header, {workload: summary(found, found[peer_name])}, WORKLOADS)
    return notes, problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--turns", type=int, help="By default 15, and 3 for images and robot-4096.")
    parser.add_argument("--seconds", type=float, default=0.7, help="A turn is whole epochs, for at least this long.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--core", type=int, action="append", help="Use only this core. It may be repeated.")
    parser.add_argument(
        "--cache",
        type=lambda path: Path(path).absolute(),
        help="Keep compiled code in this folder, and start each contender once. Warm-up is then held to no limit.\n"
        "By default ours compiles afresh, and is started again to time its warm-up from the cache.",
    )
    parser.add_argument("--no-targets", dest="targets", action="store_false", help="Fail only if a contender does.")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is called {unknown.pop()}")
    if arguments.core:
        if not set(arguments.core) <= os.sched_getaffinity(0):
            parser.error(f"--core must be among {sorted(os.sched_getaffinity(0))}")
        os.sched_setaffinity(0, arguments.core)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contenders are closed

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    results = [measure(workload, arguments) for workload in arguments.workloads]
    print("", *(f"- {note}" for notes, _ in results for note in notes), sep="\n", flush=True)
    sys.exit("\n".join(problem for _, problems in results for problem in problems) or None)


if __name__ == "__main__":
    main()
