"""`data.vectorization: async`: Gymnasium's worker processes, made to fail clearly and to leave nothing behind.

A worker may hold several envs. Gymnasium's `AsyncVectorEnv` takes that share of them for a single env.
"""

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from multiprocessing.connection import wait
from typing import Any, Literal, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import CloudpickleWrapper, batch_space

from lit_ppo.envs.infos import (
    LAST_INFO,
    OTHER_INFO_KEYS,
    SUCCESS,
    BatchStepResult,
    Options,
    ResetResult,
    StepResult,
    keys_in,
    success_of,
)
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.envs.sync import SyncEnvs, make_each, seeds_for, stack_infos
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.support.imports import describe_exit
from lit_ppo.support.seeding import seed_globals
from lit_ppo.support.stop_signals import exit_with_parent

Result = TypeVar("Result")
StartMethod = Literal["fork", "forkserver", "spawn"]

MAX_WORKERS = 1024
# These ask a run to finish its epoch and save. They reach every process of a job, and the workers must survive them.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
RESULTS = "results"  # in a share's info: its envs' own results, in a tuple so that Gymnasium does not stack them


class Share(gym.Env):
    """One worker's envs. Observations and actions are padded to `width` rows, since all workers need equal spaces."""

    def __init__(self, envs: Sequence[gym.Env], first: int, width: int) -> None:
        self.envs = SyncEnvs(envs, stack_infos=list)  # `SharedEnvs` stacks them with those of the other shares
        self.width = width
        self._indices = slice(first, first + len(envs))
        self.metadata = envs[0].metadata
        self.spaces = (envs[0].observation_space, envs[0].action_space)
        self.observation_space, self.action_space = (batch_space(space, width) for space in self.spaces)
        self._observations, self._actions = Layout(self.spaces[0], "obs"), Layout(self.spaces[1], "action")

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        assert options is not None
        for_envs = options["for_envs"] | {"reset_mask": options["masks"][self._indices]}
        obs, infos = self.envs.reset(seed=options["seeds"][self._indices], options=for_envs)
        return self._padded(obs), {RESULTS: (infos,)}

    def step(self, action: Any) -> StepResult:
        size = self.envs.num_envs
        obs, *numbers, infos = self.envs.step(
            action if size == self.width else _rows(self._actions, action, slice(size))
        )
        return self._padded(obs), 0.0, False, False, {RESULTS: (*(part.tolist() for part in numbers), infos)}

    def call_all(self, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple:
        return self.envs.call(name, *args, **kwargs)

    def _call_each(self, call: tuple[str, list[tuple]]) -> None:
        self.envs.call_each(*call)

    next_call = property(fset=_call_each, fget=lambda _: None)  # only `set_attr` sends each worker its own value

    def close(self) -> None:
        with ExitStack() as each:  # also if one of them raises
            for env in self.envs.envs:
                each.callback(env.close)

    def _padded(self, obs: Any) -> Any:
        size = self.envs.num_envs
        return obs if size == self.width else _rows(self._observations, obs, np.arange(self.width) % size)


class SharedEnvs(VectorEnv):
    """Presents the envs of all shares as one vector env, with no autoreset. The next step overwrites an observation."""

    def __init__(
        self, make: Callable[[int], gym.Env], num_envs: int, num_workers: int, start_method: StartMethod | None
    ) -> None:
        self.shares = shares = [share.tolist() for share in np.array_split(range(num_envs), min(num_workers, num_envs))]
        self.workers = workers = Workers(make, shares, start_method)
        self.num_envs, self.metadata = num_envs, workers.metadata
        width = len(shares[0])  # the first is the largest
        self.single_observation_space, self.single_action_space = spaces = workers.ask(workers.call, "spaces")[0]
        self.observation_space, self.action_space = (batch_space(space, self.num_envs) for space in spaces)
        self._observations, self._actions = Layout(spaces[0], "obs"), Layout(spaces[1], "action")
        self._envs = np.array([np.resize(share, width) for share in shares])  # [workers, width]: the env in each row
        is_real = np.array([np.arange(width) < len(share) for share in shares]).ravel()
        self._real_rows = slice(None) if is_real.all() else is_real

    def reset(self, *, seed: Sequence[int | None] | int | None = None, options: Options | None = None) -> ResetResult:
        for_envs = dict(options or {})
        masks = for_envs.pop("reset_mask", np.ones(self.num_envs, bool))
        seeds = seeds_for(seed, self.num_envs)
        options = {"for_envs": for_envs, "seeds": seeds, "masks": masks, "reset_mask": masks[self._envs].any(1)}
        obs, info = self.workers.ask(self.workers.reset, options=options)
        # A worker with no env to reset has no results.
        pairs = zip(info[RESULTS], self.shares, strict=True)
        infos: list[list[dict]] = [results[0] if results else [{}] * len(share) for results, share in pairs]
        return self._joined(obs), stack_infos(list(chain(*infos)))

    def step(self, actions: Any) -> BatchStepResult:
        obs, *_, info = self.workers.ask(self.workers.step, _rows(self._actions, actions, self._envs))
        rewards, terminated, truncated, infos = (list(chain(*parts)) for parts in zip(*info[RESULTS], strict=True))
        return self._joined(obs), np.array(rewards), np.array(terminated), np.array(truncated), stack_infos(infos)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple:
        """Return each env's attribute, or the result of its method."""
        return tuple(chain(*self.workers.ask(self.workers.call, "call_all", name, args, kwargs)))

    get_attr = call

    def call_each(self, name: str, arguments: Sequence[tuple]) -> None:
        calls = [(name, [arguments[index] for index in share]) for share in self.shares]
        self.workers.ask(self.workers.set_attr, "next_call", calls)

    def set_attr(self, name: str, values: Any) -> None:
        """Give each env its own entry of a list or tuple, or all of them any other value."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise BadInput(f"set_attr got {len(values)} values for {self.num_envs} envs.")
        self.call_each("set_wrapper_attr", [(name, value) for value in values])

    def render(self) -> tuple:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.workers.close(**kwargs)

    def _joined(self, obs: Any) -> Any:
        parts = self._observations.flatten(obs).items()
        return self._observations.unflatten(
            {name: part.reshape(self._envs.size, *part.shape[2:])[self._real_rows] for name, part in parts}
        )


class Workers(AsyncVectorEnv):
    """Runs a `Share` in each process, with the envs that `make` gives for that share's indices."""

    def __init__(self, make: Callable[..., gym.Env], shares: list[list[int]], start_method: StartMethod | None) -> None:
        self._is_waiting = False  # stays true if an exchange with the workers is interrupted
        self.processes = []
        self._shares = shares
        self._forks = multiprocessing.get_context(start_method).get_start_method() == "fork"
        if not self._forks:
            try:
                pickle.dumps(CloudpickleWrapper(make))
            except (TypeError, pickle.PicklingError) as error:
                raise BadInput(
                    "Unless data.start_method is fork, data.env, its env_kwargs and its wrappers must pickle "
                    f"({one_line(error)}). Make such objects inside the env."
                ) from error
        atexit.register(self.close)  # or Python would wait for ever for the workers of envs that were left open
        in_workers = [
            partial(_start, make, share, len(shares[0]), os.getpid(), torch.initial_seed()) for share in shares
        ]
        # Daemons could not start processes of their own, as simulators do.
        self.ask(
            super().__init__,
            in_workers,
            copy=False,
            context=start_method,
            daemon=False,
            autoreset_mode=AutoresetMode.DISABLED,
        )

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        atexit.unregister(self.close)
        if not (self._is_waiting or terminate) and all(process.is_alive() for process in self.processes):
            super().close_extras(timeout)
        for process in filter(lambda process: process.pid, self.processes):
            process.kill()  # Gymnasium would send SIGTERM, which they ignore
            process.join()

    def _raise_if_errors(self, successes: Iterable[bool]) -> None:
        """Raise a worker's error. Gymnasium would also repeat it as warnings, and fail on any `%` in its text."""
        if errors := [self.error_queue.get() for success in successes if not success]:
            _, kind, message, _ = min(errors)  # that of the first worker
            raise kind(message)

    def ask(self, method: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Call one of the methods that talk to the workers. If it fails, end them."""
        self._is_waiting = True
        try:
            result = method(*args, **kwargs)
        except (EOFError, ConnectionError) as error:
            cause = self._describe_exit() or f"An env's worker process was lost ({one_line(error)})."
            advice = " If the env cannot be forked, set data.start_method to spawn." if self._forks else ""
            self.close()
            raise TrainingError(cause + advice) from None
        except BaseException:
            self.close()
            raise
        self._is_waiting = False
        return result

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

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        if seed is not None:
            seed_globals(seed)  # or all workers would share the stream that they were forked with
        return self._run(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        result = self._run(self.env.step, action)
        if LAST_INFO in (info := result[4]):  # keep only what training reads, since the rest may not pickle
            (last,) = info[LAST_INFO]
            ours = {key: value for key, value in last.items() if str(key).startswith("lit_ppo/")}
            info[LAST_INFO] = (ours | {SUCCESS: success_of(last), OTHER_INFO_KEYS: sorted(keys_in(last))},)
        return result

    def _run(self, method: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        try:
            return method(*args, **kwargs)
        except SystemExit as stop:
            raise TrainingError(describe_exit(f"Env {self.index} of data.env", stop)) from None
        except (BadInput, TrainingError) as error:
            raise (BadInput if isinstance(error, BadInput) else TrainingError)(str(error)) from None
        except Exception as error:
            summary = f"Env {self.index} raised {one_line(error)} in its worker process."
            raise TrainingError(f"{summary}\n{traceback.format_exc().rstrip()}") from None


def _name(share: list[int]) -> str:
    return f"env {share[0]}" if len(share) == 1 else f"envs {share[0]} to {share[-1]}"


def _start(make: Callable[[int], gym.Env], share: list[int], width: int, parent: int, seed: int) -> gym.Env:
    def make_one(index: int) -> gym.Env:
        seed_globals(seed, index)
        return _WorkerEnv(make(index), index)

    if os.getpid() == parent:  # Gymnasium makes a share here, only to read its spaces
        return Share([make(0)], 0, width)
    gc.freeze()  # the parent's garbage may own threads, and freeing it here would crash
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which an env's own subprocesses would inherit
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # a forked thread pool would hang
    try:
        return Share(make_each(make_one, share), share[0], width)
    except BadInput as error:  # Gymnasium cannot send back an error from start-up
        sys.exit(f"{_name(share).capitalize()}: {error}")


def _rows(layout: Layout, batch: Any, rows: slice | np.ndarray) -> Any:
    return layout.unflatten({name: part[rows] for name, part in layout.flatten(batch).items()})
