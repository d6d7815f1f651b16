"""However one rank ends, all of them end, and say why."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from lightning_fabric.utilities import rank_zero_only

from lit_ppo.cli import launchers
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support import watchdog
from tests.forks import Process, free_port
from tests.helpers import ROOT, TINY, checkpoint, command, fit, refusal, rows, run

OPTIONS = f"{TINY} --data.env tests.system.cli.test_ranks.Troubled --evaluation.episodes 0 --checkpoint.every_seconds 0"
RESUME = "To go on: python -m lit_ppo fit --ckpt_path run/checkpoints/last.ckpt"


class Troubled(gym.Wrapper):
    """CartPole. TROUBLE, as "what rank", says what happens there when it is made, or in the third epoch."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.total, (self.what, on_rank) = 0, os.environ.get("TROUBLE", "nothing 0").split()
        if int(on_rank) != rank_zero_only.rank:
            self.what = "nothing"
        if self.what == "unmakeable":
            raise KeyError("no licence")

    def step(self, action):
        self.total += 1
        if self.total == 40 and self.what != "nothing":
            Path("reached").touch()
            if self.what == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.what == "signalled_twice":
                os.killpg(0, signal.SIGTERM)  # as a scheduler does
                os.kill(os.getppid(), signal.SIGTERM)  # as a launcher then does, to this worker's parent
            while self.what == "hangs" or (self.what in ("waits", "signalled_twice") and not Path("released").exists()):
                time.sleep(0.01)
            while self.what == "holds_gil":
                sum(range(10**15))  # a loop in C that looks for no signals
        return self.env.step(action)


def variables_of(launcher, ranks):
    """Return what the launcher gives each rank, with one rank on each node."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    if launcher == "torchrun":
        shared |= {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": str(ranks), "LOCAL_RANK": "0"}
        return [shared | dict.fromkeys(("RANK", "GROUP_RANK"), str(index)) for index in range(ranks)]
    shared |= {"SLURM_NTASKS": str(ranks), "SLURM_NNODES": str(ranks), "SLURM_NTASKS_PER_NODE": "1"}
    shared |= {"SLURM_STEP_ID": "0", "SLURM_LOCALID": "0", "SLURM_JOB_NAME": "job"}
    return [shared | dict.fromkeys(("SLURM_PROCID", "SLURM_NODEID"), str(index)) for index in range(ranks)]


@pytest.fixture
def start():
    """Give a function that starts a process with each of its arguments, or one that starts the others itself."""
    started = []

    def start(launcher, *own_arguments, trouble="nothing 0"):
        nodes = len(own_arguments)
        for own, variables in zip(own_arguments, variables_of(launcher, nodes) if launcher else [{}], strict=True):
            arguments = f"{OPTIONS} --run_dir run --trainer.num_nodes {nodes} {own}"
            started.append(Process(f"fit {arguments}", variables | {"TROUBLE": trouble}))
        return started[-nodes:]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def signal_twice(process, first, second):
    until(Path("reached").exists)
    os.killpg(process.pid, first)
    time.sleep(2 * watchdog.REPEAT_SECONDS)  # or the two would be one request
    os.killpg(process.pid, second)


def assert_all_say(processes, code, message):
    for process in processes:
        exit_code, output = process.result()
        assert (exit_code, output.count(message)) == (code, 1) and "Traceback" not in output, output
        assert len([line for line in output.splitlines() if line and not line.endswith("left")]) <= 5, output


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_a_folder_that_rank_0_finds_locked_ends_all_ranks(start, launcher):
    with RunFolder(Path("run")).locked():
        assert_all_say(start(launcher, "", ""), 2, "run is in use by another process")


@pytest.mark.parametrize("ranks", [("--config missing.yaml", ""), ("", "", "--config missing.yaml")])
def test_a_refusal_on_one_rank_before_it_has_a_trainer_ends_all_ranks(start, ranks):
    assert_all_say(start("srun", *ranks), 2, "Error: ")
    assert all("missing.yaml" in log.read_text() for log in Path().glob("*.log"))


def test_a_run_that_rank_0_alone_sees_finished_ends_all_ranks(start):
    fit(f"{OPTIONS} --run_dir run")
    assert_all_say(start("srun", "", "--run_dir not_shared"), 0, "This run is already finished, at 320 steps.")


def test_a_refusal_on_all_ranks_is_printed_once(start):
    (code, output), other = (process.result() for process in start("srun", *["--trainer.devices 2"] * 2))
    assert code == 2 and "SLURM has 2 process(es) for this run" in output and other == (2, "")


@pytest.mark.parametrize(("launcher", "ranks", "killed"), [("srun", 3, 2), ("torchrun", 2, 0)])
def test_when_a_rank_is_killed_the_others_say_how_to_resume(start, launcher, ranks, killed):
    processes = start(launcher, "", *["--run_dir unused"] * (ranks - 1), trouble=f"killed {killed}")
    assert processes.pop(killed).result()[0] == -signal.SIGKILL
    assert_all_say(processes, 1, f"Rank {killed} was killed or crashed, so the run has ended. {RESUME}")
    assert checkpoint("run")["data"]["history"]["env_steps"] == 2 * 32 * ranks


def test_a_bug_on_a_rank_that_is_starting_keeps_its_traceback(start):
    first, second = start("srun", "", "", trouble="unmakeable 1")
    (code, output), (other_code, other) = first.result(), second.result()
    assert code == other_code != 0 and re.search("Rank 1: .*no licence", output) and "Traceback" not in output
    assert "no licence" in other


@pytest.mark.parametrize(
    ("target", "number", "code", "message"),
    [
        ("group", signal.SIGINT, 130, "SIGINT stopped the run before it began to train."),
        ("child", signal.SIGKILL, 1, "Rank 1 was killed or crashed, so the run has ended. It has no checkpoint yet"),
        ("parent", signal.SIGKILL, -signal.SIGKILL, "Rank 0 was killed or crashed"),
    ],
)
def test_a_signal_while_rank_1_imports_leaves_no_rank_behind(start, target, number, code, message):
    (job,) = start(None, "--trainer.devices 2")
    until(Path("run/config.yaml").exists)
    (child,) = until(psutil.Process(job.pid).children)
    os.kill({"group": -job.pid, "parent": job.pid, "child": child.pid}[target], number)
    until(lambda: is_gone(child))
    assert_all_say([job], code, message)


def test_a_signal_during_the_imports_of_one_srun_task_ends_the_other(start):
    first, second = variables_of("srun", 2)
    arguments = f"{OPTIONS} --run_dir run --trainer.num_nodes 2"
    words = [sys.executable, "-X", "importtime", *command(arguments)[1:]]
    with subprocess.Popen(words, env=os.environ | second, stderr=subprocess.PIPE, text=True) as task:
        other = Process(f"fit {arguments}", first)
        next(line for line in task.stderr if "torch" in line)
        task.terminate()
        task.communicate()
    assert task.returncode == 143
    assert_all_say([other], 143, "SIGTERM stopped the run before it began to train.")


@pytest.mark.parametrize(
    ("options", "trouble", "first", "second", "code"),
    [
        ("", "hangs 0", signal.SIGTERM, signal.SIGTERM, 143),
        ("--data.vectorization async --data.num_envs 1", "holds_gil 0", signal.SIGUSR1, signal.SIGINT, 130),
    ],
)
def test_a_second_signal_ends_a_run_whose_env_hangs(start, options, trouble, first, second, code):
    (job,) = start(None, options, trouble=trouble)
    until(Path("reached").exists)
    workers = psutil.Process(job.pid).children()
    signal_twice(job, first, second)
    assert_all_say([job], code, f"ended the run without a save. {RESUME}")
    until(lambda: all(map(is_gone, workers)))
    assert len(rows("run")) == 2


def test_a_second_signal_ends_a_run_whose_env_hangs_with_the_gil(start):
    (job,) = start(None, "", trouble="holds_gil 0")
    signal_twice(job, signal.SIGTERM, signal.SIGTERM)
    assert_all_say([job], -signal.SIGKILL, "Its last checkpoint is whole.")


def test_a_second_signal_to_a_rank_that_waits_in_a_collective_ends_both(start):
    processes = start("srun", "", "", trouble="hangs 1")
    signal_twice(processes[0], signal.SIGTERM, signal.SIGTERM)
    assert_all_say(processes, 143, f"ended the run without a save. {RESUME}")


@pytest.mark.parametrize("trouble", ["signalled_twice", "waits"])
def test_a_repeated_request_or_slurms_warning_and_then_sigterm_still_saves(start, trouble):
    (job,) = start(None, "--data.vectorization async", trouble=f"{trouble} 0")
    until(Path("reached").exists)
    if trouble == "waits":
        signal_twice(job, signal.SIGUSR1, signal.SIGTERM)
    time.sleep(2 * watchdog.REPEAT_SECONDS)  # the time in which a second request would end the run
    Path("released").touch()
    assert_all_say([job], 143, "Stopped after 96 steps")
    assert checkpoint("run")["data"]["history"]["env_steps"] == 96


BATCH_SCRIPT = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


def test_a_batch_script_without_srun_starts_its_ranks_and_notices_when_one_is_killed(start):
    os.environ.update(BATCH_SCRIPT, SLURM_NTASKS_PER_NODE="2")
    assert_all_say(start(None, "--trainer.devices 2", trouble="killed 1"), 1, RESUME)
    assert [row["env_steps"] for row in rows("run")] == [64, 128]


def test_a_batch_script_without_srun_is_refused_on_two_nodes(capsys, monkeypatch):
    monkeypatch.setattr(launchers, "NO_SRUN_SECONDS", 0.1)
    os.environ.update(BATCH_SCRIPT, SLURM_NTASKS_PER_NODE="1", MASTER_PORT=str(free_port()))
    assert "Put srun before python." in refusal(capsys, f"{TINY} --trainer.num_nodes 2")


@pytest.mark.parametrize(("status", "calls"), [(143, "requeue 7\n"), (0, ""), (1, "")])
def test_the_manuals_slurm_script_requeues_only_a_run_that_a_signal_stopped(status, calls):
    (script,) = re.findall(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/runs.md").read_text(), re.DOTALL)
    stand_ins = f'srun() {{ return {status}; }}\nscontrol() {{ echo "$@"; }}\n'
    assert run(["bash", "-c", stand_ins + script], status, env=os.environ | {"SLURM_JOB_ID": "7"}) == calls
