"""`data.vectorization: async`: Gymnasium's worker processes, made to fail clearly and to leave nothing behind."""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from operator import itemgetter
from typing import Any, Literal

import gymnasium as gym
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import CloudpickleWrapper

from lit_ppo.envs.infos import LAST_INFO, OTHER_KEYS, SUCCESS, keys_in, success_of
from lit_ppo.envs.shares import Share
from lit_ppo.envs.sync import make_each
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.support.imports import describe_exit
from lit_ppo.support.seeding import seed_globals
from lit_ppo.support.stop_signals import exit_with_parent

StartMethod = Literal["fork", "forkserver", "spawn"]

MAX_WORKERS = 1024
# These ask a run to finish its epoch and save. They reach every process of a job, and the workers must survive them.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Workers(AsyncVectorEnv):
    """Runs a `Share` in each process, with the envs that `make` gives for that share's indices."""

    def __init__(
        self, make: Callable[[int], gym.Env], shares: list[list[int]], start_method: StartMethod | None
    ) -> None:
        self._is_waiting = False  # stays true if an exchange with the workers is interrupted
        self.processes, self._shares = [], shares
        self._forks = multiprocessing.get_context(start_method).get_start_method() == "fork"
        if not self._forks:
            _check_pickles(make)
        atexit.register(self.close)  # or Python would wait for ever for the workers of envs that were left open
        in_workers = [
            partial(_start, make, share, len(shares[0]), os.getpid(), torch.initial_seed()) for share in shares
        ]
        with self._exchange():
            # Daemons could not start processes of their own, as simulators do.
            super().__init__(
                in_workers, copy=False, context=start_method, daemon=False, autoreset_mode=AutoresetMode.DISABLED
            )

    def reset(self, **kwargs: Any) -> Any:
        with self._exchange():
            return super().reset(**kwargs)

    def step(self, actions: Any) -> Any:
        with self._exchange():
            return super().step(actions)

    def set_attr(self, name: str, values: Any) -> None:
        with self._exchange():
            super().set_attr(name, values)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with self._exchange():
            return super().call(name, *args, **kwargs)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        atexit.unregister(self.close)
        if not (self._is_waiting or terminate) and all(process.is_alive() for process in self.processes):
            super().close_extras(timeout)
        for process in filter(lambda process: process.pid, self.processes):
            process.kill()  # Gymnasium would send SIGTERM, which they ignore
            process.join()

    def _raise_if_errors(self, successes: Any) -> None:
        """Raise a worker's error. Gymnasium would also repeat it as warnings, and fail on any `%` in its text."""
        if errors := [self.error_queue.get() for success in successes if not success]:
            _, kind, message, _ = min(errors, key=itemgetter(0))
            raise kind(message)

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            yield
        except (EOFError, ConnectionError) as error:
            cause = self._describe_exit() or f"An env's worker process was lost ({one_line(error)})."
            advice = " If the env cannot be forked, set data.start_method to spawn." if self._forks else ""
            self.close()
            raise TrainingError(cause + advice) from None
        except BaseException:
            self.close()
            raise
        self._is_waiting = False

    def _describe_exit(self) -> str | None:
        ended = wait([process.sentinel for process in self.processes], timeout=5)
        for share, process in zip(self._shares, self.processes, strict=False):
            if process.sentinel in ended:
                process.join()
                code = process.exitcode or 0
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                return f"The worker process of {_name(share)} {how}."
        return None


class _WorkerEnv(gym.Wrapper):
    """Sends errors back as text: an env's own may not pickle, and Gymnasium would then wait for it for ever."""

    def __init__(self, env: gym.Env, index: int) -> None:
        super().__init__(env)
        self.index = index

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            seed_globals(seed)  # or all workers would share the stream that they were forked with
        return self._run(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result = self._run(self.env.step, action)
        if LAST_INFO in (info := result[4]):  # keep only what training reads, since the rest may not pickle
            (last,) = info[LAST_INFO]
            ours = {key: value for key, value in last.items() if str(key).startswith("lit_ppo/")}
            info[LAST_INFO] = (ours | {SUCCESS: success_of(last), OTHER_KEYS: sorted(keys_in(last))},)
        return result

    def _run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except SystemExit as stop:
            raise TrainingError(describe_exit(f"Env {self.index} of data.env", stop)) from None
        except (BadInput, TrainingError) as error:
            raise (BadInput if isinstance(error, BadInput) else TrainingError)(str(error)) from None
        except Exception as error:
            summary = f"Env {self.index} raised {one_line(error)} in its worker process."
            raise TrainingError(f"{summary}\n{traceback.format_exc().rstrip()}") from None


def _check_pickles(make: Callable) -> None:
    try:
        pickle.dumps(CloudpickleWrapper(make))
    except (TypeError, pickle.PicklingError) as error:
        raise BadInput(
            "Unless data.start_method is fork, data.env, its env_kwargs and its wrappers must pickle "
            f"({one_line(error)}). Make such objects inside the env."
        ) from error


def _name(share: list[int]) -> str:
    return f"env {share[0]}" if len(share) == 1 else f"envs {share[0]} to {share[-1]}"


def _start(make: Callable[[int], gym.Env], share: list[int], width: int, parent: int, seed: int) -> gym.Env:
    def make_one(index: int) -> gym.Env:
        seed_globals(seed, index)
        return _WorkerEnv(make(index), index)

    if os.getpid() == parent:  # Gymnasium makes a share here, only to read its spaces
        return Share([make(0)], 0, width)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which an env's own subprocesses would inherit
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # a forked thread pool would hang
    try:
        return Share(make_each(make_one, share), share[0], width)
    except BadInput as error:  # Gymnasium cannot send back an error from start-up
        sys.exit(f"{_name(share).capitalize()}: {error}")
