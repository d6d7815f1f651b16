import os
import signal
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

from lit_ppo import RolloutDataModule
from lit_ppo.support.errors import TrainingError
from tests.helpers import TINY, assert_same_run, checkpoint, command, fit, refusal, rows

ASYNC = f"{TINY} --data.vectorization async"


def workers(parent=None):
    """Forked, so with their parent's command line."""
    parent = psutil.Process(parent)
    alive = [child for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if child.cmdline() == parent.cmdline()]


def test_async_is_the_same_run_as_sync_and_leaves_no_process():
    fit(f"{TINY} --data.env tests.toy_envs.Picky --run_dir sync")
    fit(f"{ASYNC} --data.env tests.toy_envs.Picky --run_dir async")
    assert_same_run("sync", "async")
    assert not workers()


@pytest.mark.parametrize("env", ["tests.toy_envs.Picky", "tests.toy_teams.Mixed", "tests.toy_games.Brawl"])
def test_workers_with_uneven_shares_give_the_same_run_and_may_change_at_a_resume(env):
    options = f"--data.env {env} --data.num_envs 5"
    fit(f"{TINY} {options} --run_dir sync")
    fit(f"{ASYNC} {options} --data.num_workers 2 --run_dir async --trainer.max_epochs 2")
    fit("--ckpt_path async/checkpoints/last.ckpt --trainer.max_epochs -1 --data.num_workers 3")
    assert_same_run("sync", "async")
    assert not workers()


@pytest.mark.parametrize(("asked", "started"), [(2, 2), (None, 5), (9, 5)])
def test_there_are_as_many_processes_as_asked_for_and_no_more_than_envs(asked, started):
    with closing(RolloutDataModule(num_envs=5, vectorization="async", num_workers=asked).open_envs()):
        assert len(workers()) == started


@pytest.mark.parametrize(
    ("options", "message"), [(TINY, "needs data.vectorization: async"), (f"{ASYNC} --data.num_workers 0", "from 1 to")]
)
def test_a_number_of_workers_that_cannot_apply_is_refused(options, message, capsys):
    assert message in refusal(capsys, f"--data.num_workers 2 {options}")


def test_each_env_can_be_reached_as_in_gymnasiums_vector_envs():
    with closing(RolloutDataModule(num_envs=3, vectorization="async", num_workers=2).open_envs()) as envs:
        envs.set_attr("force_mag", 4)
        envs.set_attr("gravity", [1, 2, 3])
        assert envs.get_attr("force_mag") == (4, 4, 4) and envs.call("get_wrapper_attr", "gravity") == (1, 2, 3)


def test_a_percent_sign_in_an_envs_error_stays_text():
    class Divides(gym.Wrapper):
        def reset(self, **kwargs):
            return 1 % 0

    with pytest.raises(TrainingError, match="Env 0 raised ZeroDivisionError"):
        RolloutDataModule(num_envs=2, vectorization="async", wrappers=[Divides]).open_envs().reset()
    assert not workers()


def test_a_dead_worker_is_named_by_its_envs():
    with closing(RolloutDataModule(num_envs=5, vectorization="async", num_workers=2).open_envs()) as envs:
        envs.workers.processes[1].kill()
        with pytest.raises(TrainingError, match="worker process of envs 3 to 4 was killed by SIGKILL"):
            envs.reset(seed=0)


def test_a_refusal_that_comes_after_the_envs_are_made_leaves_no_process(capsys):
    assert "data.replay.capacity" in refusal(capsys, f"{ASYNC} --data.replay.capacity 1e12")
    assert not workers()


def test_no_two_workers_share_a_global_generator():
    fit(f"{ASYNC} --data.env tests.toy_envs.Witness --data.total_steps 1 --evaluation.episodes 0")
    draws = Path("draws").read_text().split()
    assert len(set(draws)) == len(draws) == 4


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("raise", "Env 1 raised KeyError: ('the simulator broke'"),
        ("die", "worker process of env 1 was killed by SIGKILL"),
    ],
)
def test_a_worker_that_raises_or_dies_is_named_and_none_is_left(field, message, capsys):
    Path("second_fails.py").write_text(
        "import multiprocessing\nfrom tests.toy_envs import Faulty\n"
        "make = lambda field: Faulty(field, 20 if multiprocessing.current_process().name.endswith('-1') else -1)"
    )
    env = f"--data.env second_fails.make --data.env_kwargs.field {field} --data.num_envs 3"
    fit(f"{ASYNC} {env} --run_dir run --checkpoint.every_seconds 0", 1)
    assert message in capsys.readouterr().err and not workers()
    assert checkpoint("run")["data"]["history"]["env_steps"] == 48


def test_an_env_that_can_be_made_only_outside_a_worker_gives_its_error(capfd):
    Path("licensed.py").write_text(
        "import multiprocessing\nfrom tests.toy_envs import Counter\n"
        "make = lambda: open('licence') if multiprocessing.parent_process() else Counter()"
    )
    fit(f"{ASYNC} --data.env licensed.make", 1)
    message = capfd.readouterr().err
    assert "No such file or directory: 'licence'" in message and "Traceback" not in message and not workers()


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None
        time.sleep(0.05)


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_workers_outlast_a_ctrl_c_to_the_whole_group_but_not_their_parent(name, code):
    options = f"{ASYNC} --run_dir run --data.total_steps 1e9 --model.compile false --checkpoint.every_seconds 0"
    with subprocess.Popen(command(options), start_new_session=True) as process:
        try:
            wait_for("run/checkpoints/last.ckpt", process)
            children = workers(process.pid)
            (os.killpg if name == "SIGINT" else os.kill)(process.pid, getattr(signal, name))
            assert process.wait(60) == code and len(children) == 2
        finally:
            process.kill()
    for child in children:  # an orphan stays a zombie where nothing reaps it
        deadline = time.monotonic() + 60
        with suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    assert code < 0 or checkpoint("run")["data"]["history"]["epochs"] == len(rows("run"))
