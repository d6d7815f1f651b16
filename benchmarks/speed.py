"""Env steps a second, beside Stable-Baselines3, sb3-contrib, SBX, Rejax and rsl_rl. Use an idle Linux machine.

python benchmarks/speed.py                             # the docs' tables
python benchmarks/speed.py classic --only sb3 eager    # a part

A machine's speed drifts. So all contenders stay alive and take short turns on one core, and each ratio is the median
over turns of times that were taken seconds apart.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from contenders import CONTENDERS, WORKLOADS, contenders_for

# Times the peer: eager, compiled, and compiled on a `TensorEnv`.
TARGETS = {"classic": (1.8, 3, 6), "control": (1.8, 4.5, 10), "LSTM": (3, 9, 12), "wide": (2, 3.3, 5)}
TARGETS |= {"images": (1, 1.4), "images-2": (1, 2), "robot-64": (1.5,), "robot-1024": (1, 1.5), "robot-4096": (1,)}
MOST_MEMORY = 1.5  # times the peer's, when eager
COLUMNS = ["Workload", "Contender", "Steps/s", "Times the peer (range)", "Of the limit", "Env / acting / update"]
COLUMNS += ["Peak MiB", "Start-up, s", "Warm-up, s"]


class Contender:
    """A process of `contenders.py`, from its start until it has warmed up and waits for its first timed turn."""

    def __init__(self, workload: str, name: str, device: str, folder: Path, cache: str) -> None:
        self.name, self.turns, self.ranks = name, [], 2 if name == "two-ranks" else 1
        threads = WORKLOADS[workload].cores
        cores = sorted(os.sched_getaffinity(0))[-self.ranks * threads :]
        variables = {"OMP_NUM_THREADS": str(threads), "RUN_DIR": str(folder / name), "TORCHINDUCTOR_CACHE_DIR": cache}
        started = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("contenders.py"), workload, name, device],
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
        self.first_turn = self.turn()["seconds"]

    def turn(self) -> dict[str, float]:
        print(file=self.process.stdin, flush=True)
        return self._report()

    def median(self, field: str = "seconds") -> float:
        return median(turn[field] for turn in self.turns)

    def ratios(self, other: "Contender") -> list[float]:
        """How many times as fast as `other` it was, turn by turn."""
        pairs = zip(self.turns, other.turns, strict=True)
        return [self.ranks * theirs["seconds"] / own["seconds"] for own, theirs in pairs]

    def close(self) -> None:
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _report(self) -> dict[str, float]:
        said = []
        for line in self.process.stdout:
            if line.startswith("turn {"):
                return json.loads(line.removeprefix("turn"))
            if "eagerly" in line:
                raise SystemExit(line)
            said.append(line)
        raise SystemExit(f"{self.name} failed:\n{''.join(said)}")


def race(workload: str, names: list[str], turns: int, device: str, cache: str | None) -> dict[str, Contender]:
    with ExitStack() as stack:
        folder, found = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for name in names:
            found[name] = Contender(workload, name, device, folder, cache or str(folder / f"{name}-cache"))
            stack.callback(found[name].close)
        for _ in range(turns):
            for contender in found.values():
                contender.turns.append(contender.turn())
    return found


def rows(workload: str, found: dict[str, Contender]) -> list[list[str]]:
    work = WORKLOADS[workload]
    table = []
    for name, own in found.items():
        rate = own.ranks * work.envs * work.steps * work.epochs / own.median()
        ratios, limit = (own.ratios(found[other]) if other in found else None for other in (work.peer, "env"))
        limit = None if name in ("rejax", "tensor") else limit  # they do not step Gymnasium's env
        split = " / ".join(
            f"{own.median(part) / own.median():.0%}" for part in ("env", "acting", "update") if part in own.turns[0]
        )
        cells = [f"{rate:,.0f}", f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""]
        cells += [f"{median(limit):.0%}" if limit else "", split, f"{own.turns[-1]['peak']:.0f}", f"{own.start_up:.1f}"]
        table.append([workload, name, *cells, f"{max(own.first_turn - own.median(), 0):.1f}"])
    return table


def misses(workload: str, found: dict[str, Contender]) -> list[str]:
    peer = WORKLOADS[workload].peer
    missed = [
        f"{workload}: {name} is {ratio:.2f} times as fast as {peer}, and should be {target}"
        for name, target in zip(("eager", "compiled", "tensor"), TARGETS[workload], strict=False)
        if {name, peer} <= found.keys() and (ratio := median(found[name].ratios(found[peer]))) < target
    ]
    peaks = {name: contender.turns[-1]["peak"] for name, contender in found.items()}
    if (memory := peaks.get("eager", 0) / peaks.get("sb3", math.inf)) > MOST_MEMORY:
        missed.append(f"{workload}: eager takes {memory:.2f} times the memory of sb3, and may take {MOST_MEMORY}")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--turns", type=int, help="By default 15, and 3 for images and robot-4096.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cache", help="A folder for compiled code. Without one, each run compiles afresh.")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is called {unknown.pop()}")

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    missed = []
    for workload in arguments.workloads:
        names = [name for name in arguments.only if name in contenders_for(workload)]
        turns = arguments.turns or (3 if workload in ("images", "images-2", "robot-4096") else 15)
        found = race(workload, names, turns, arguments.device, arguments.cache)
        for row in rows(workload, found):
            print(f"| {' | '.join(row)} |", flush=True)
        missed += misses(workload, found)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
