"""A share of the tests that take `GPU` from tests/helpers.py, for `gpu_check.py`. It needs pytest and Hypothesis.

python benchmarks/parts/device_tests.py DEVICE SHARE SHARES [options for pytest]

On `cpu` it runs the same tests with their other parameter. Each result is printed at once, so that it outlives a kill.
"""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# What a test needs beyond the main dependencies, by the words in its id.
PACKAGES = {
    "sets and graphs": "pettingzoo",
    "mappo": "pettingzoo",
    "happo": "pettingzoo",
    "turns": "pettingzoo",
    "demonstrations": "minari",
}


def missing_package(item: pytest.Function) -> str | None:
    packages = [package for words, package in PACKAGES.items() if words in item.callspec.id]
    return next((package for package in packages if find_spec(package) is None), None)


def takes_gpu(item: pytest.Function) -> bool:
    from tests.helpers import GPU

    return any(value is GPU for mark in item.iter_markers("parametrize") for value in mark.args[1])


def is_on_gpu(item: pytest.Function) -> bool:
    return "gpu" in item.callspec.params.values()


class Share:
    """A pytest plug-in that keeps every `shares`th of the device's tests, and prints their results."""

    def __init__(self, device: str, index: int, shares: int) -> None:
        self.wants_gpu = device != "cpu"
        self.index = index
        self.shares = shares

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        of_device = [item for item in items if takes_gpu(item) and is_on_gpu(item) == self.wants_gpu]
        items[:] = of_device[self.index :: self.shares]
        for item in items:
            if package := missing_package(item):
                item.add_marker(pytest.mark.skip(f"{package} is not installed"))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self.index == 0:
            missing = re.search(r"No module named '(\w+)'", report.longreprtext)
            if missing and missing[1] in PACKAGES.values():
                print_result(report.nodeid, "skipped", f"{missing[1]} is not installed")
            else:
                print_result(report.nodeid, "failed", report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped:
            print_result(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            print_result(report.nodeid, "failed", f"{report.capstdout}\n{report.longreprtext}")
        elif report.when == "call":
            print_result(report.nodeid, "passed")


def print_result(name: str, outcome: str, reason: str = "") -> None:
    print("\nresult", json.dumps([name, outcome, reason]), flush=True)


def main() -> int:
    device, index, shares, *options = sys.argv[1:]
    # Only these files are collected, since others import the extras.
    takes_a_device = re.compile(r"^from tests.helpers import [^.]*?\bGPU\b", re.MULTILINE)
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if takes_a_device.search(path.read_text())]
    options += ["--quiet", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    code = pytest.main([*files, *options], [Share(device, int(index), int(shares))])
    return 0 if code in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED) else code  # as printed


if __name__ == "__main__":
    sys.exit(main())
