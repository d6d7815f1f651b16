"""From `data.env` and the keys beside it to a Gymnasium vector env."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any, Literal

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.envs.action_masks import CANNOT_KEEP, keep_hidden_masks, with_masked_choices
from lit_ppo.envs.conventions import (
    ADAPTERS,
    adapt,
    describe_unknown,
    has_agents,
    is_id,
    make_native,
    make_single,
    registration_of,
    restore_registration,
    simulator_factory,
    why_not_made,
)
from lit_ppo.envs.infos import ResetResult
from lit_ppo.envs.inspection import FOR_SCORING, AnyEnv, GymEnv, indices_of, layers_of, name_of, note, replace_method
from lit_ppo.envs.padding import with_padding
from lit_ppo.envs.restore import Restorable
from lit_ppo.envs.simulators.interfaces import TimeOuts
from lit_ppo.envs.spaces.masks import MASK_METHOD, MASK_SOURCE_KEY, MaskSource
from lit_ppo.envs.sync import Adapter, SyncEnvs, make_each
from lit_ppo.envs.tasks import Task, Tasks, check_can_be_mixed, task_of_each_env
from lit_ppo.envs.tensor_env import TensorEnv
from lit_ppo.envs.workers import SharedEnvs, StartMethod
from lit_ppo.envs.wrapper_state import with_raw_rewards
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import Choice, arguments_of, class_and_arguments, contained, resolve
from lit_ppo.support.sharing import remember_secrets, shareable
from lit_ppo.support.trees import own_copy, to_serializable

Vectorization = Literal["sync", "async", "native"]
Autoreset = Literal["same_step", "next_step"]

MAX_ENVS = 65_536
ENV_KEYS = ("env", "env_kwargs", "wrappers", "tasks")  # under `data` and `evaluation`, these say what the task is

_defaults: list[torch.device] = []  # one for each open env that set torch's default device


@dataclass(frozen=True)
class EnvMaker:
    """Makes the envs.

    `env` is an id, or a class or function (or its dotted path) that returns an Env, a VectorEnv, a batched simulator
    or a PettingZoo env. `with_state` says whether a central critic needs a PettingZoo env's `state()`.
    """

    env: str | Callable[..., object]
    kwargs: dict[str, Any]
    wrappers: Sequence[Choice] = ()
    vectorization: Vectorization = "sync"
    with_state: bool = False
    info_keys: dict[str, str] = field(default_factory=dict)  # the info entries to record, and how each is reduced
    renders: bool = False  # ask for images from `render()`, if it takes a render mode
    start_method: StartMethod | None = None  # of the workers under `async`
    autoreset: Autoreset | None = None  # the mode of a vector env that declares none
    is_lenient: bool = False  # whether to ignore a `vectorization` or `autoreset` that was meant for another env
    max_items: int | None = None  # what Sequences and Graphs are padded to
    num_workers: int | None = None  # under `async`; by default one for each env
    is_for_scoring: bool = False  # then rewards are raw, and what spoils only learning is let pass
    hides_text: bool = False  # whether to leave text out of the observations
    registration: EnvSpec | None = None  # for a worker that starts afresh, and lacks the ids that a script registered
    mask_source: MaskSource | None = None  # whose action mask is used, if they need not agree
    time_outs: TimeOuts | None = None  # in place of a simulator's convention
    tasks: Tasks = field(default_factory=dict)  # `vector` shares its envs among them. A lone env is of the first
    task_name: str = ""  # in a maker of one task's envs

    def __post_init__(self) -> None:
        remember_secrets([self.kwargs, self.wrappers, [vars(task) for task in self.tasks.values()]])

    def but(self, change: Task) -> "EnvMaker":
        """Return a maker with these changes. Arguments are merged, unless they come with another env."""
        maker = replace(self, kwargs=self.kwargs | (change.env_kwargs or {}))
        if change.env not in (None, self.env):
            kwargs = self.kwargs if change.env_kwargs is None else change.env_kwargs
            maker = replace(maker, env=change.env, kwargs=kwargs, is_lenient=True)
        return maker if change.wrappers is None else replace(maker, wrappers=tuple(change.wrappers))

    def by_task(self) -> dict[str, "EnvMaker"]:
        """Return a maker of each task's envs. With no tasks, that is this one, under the name ""."""
        makers = {name: replace(self, tasks={}, task_name=name).but(task) for name, task in self.tasks.items()}
        return makers or {"": self}

    @property
    def first_task(self) -> "EnvMaker":
        return next(iter(self.by_task().values()))

    def vector(self, num_envs: int, check: Callable[[GymEnv, int], None] | None = None) -> VectorEnv:
        """Make a vector env. `check` gets the first env and the number of envs, before any other is made."""
        first = self.make(num_envs)
        is_vector = isinstance(first, VectorEnv)
        try:
            makers = self._of_each_env(first, num_envs)
            if self.vectorization == ("async" if is_vector else "native") and not self.is_lenient:
                raise BadInput(
                    f"data.vectorization cannot be {self.vectorization}: data.env {to_serializable(self.env)!r} gives "
                    f"{'a VectorEnv already' if is_vector else 'one env, not a VectorEnv'}."
                )
            if check is not None:
                check(first, first.num_envs if isinstance(first, VectorEnv) else num_envs)
        except BadInput:
            first.close()
            raise
        if isinstance(first, VectorEnv):
            return first
        # These have autoreset disabled, which gives final observations with no extra step and no object arrays.
        make = partial(_adapted, makers)
        if self.vectorization == "async":
            with contained(f"data.env ({name_of(first)})"):
                first.close()
            return SharedEnvs(make, num_envs, self.num_workers or num_envs, self.start_method)
        adapted = Restorable(Adapter(first, 0, self.info_keys))
        return SyncEnvs(make_each(lambda index: make(index) if index else adapted, range(num_envs)))

    def make(self, num_envs: int = 1) -> GymEnv:
        """Make one env inside its wrappers, with padded observations. A PettingZoo env becomes one Gymnasium env."""
        env = wrapped = self.wrapped(num_envs)
        if has_agents(wrapped):
            adapter = resolve("data.env", ADAPTERS["turns" if hasattr(wrapped, "agent_iter") else "parallel"])
            with contained(f"data.env {self.env!r}", BadInput):  # it may be reset, to see whether it has a state
                env = adapter(wrapped, self.with_state, self.info_keys, self.max_items)
            if CANNOT_KEEP in (getattr(wrapped, "metadata", None) or {}):
                note(env, CANNOT_KEEP, wrapped.metadata[CANNOT_KEEP])
        if self.is_for_scoring:
            note(env, FOR_SCORING, True)
        return with_padding(env, self.max_items, self.hides_text)

    def single(self, num_envs: int = 1) -> gym.Env:
        """Act as `make`, where `data.env` is known to give one env."""
        env = self.make(num_envs)
        assert isinstance(env, gym.Env)
        return env

    def wrapped(self, num_envs: int = 1) -> AnyEnv:
        """Make one env inside its wrappers."""
        maker = self.first_task
        with _blaming(maker.task_name):
            env = maker._bare(num_envs)
            _complete_resets(env)
            for wrapper in maker.wrappers:
                with contained(f"data.wrappers: {to_serializable(wrapper)}", BadInput):
                    env = _wrap(env, wrapper)
                _complete_resets(env)
        keep_hidden_masks(env)
        env = with_masked_choices(env)
        if self.mask_source is not None:
            note(env, MASK_SOURCE_KEY, self.mask_source)
        if isinstance(env, VectorEnv):  # it gets no `Adapter`, which does this for the others
            replace_method(env, "close", contained(f"data.env ({name_of(env)})")(env.close))
        return with_raw_rewards(env) if self.is_for_scoring else env

    def _bare(self, num_envs: int) -> AnyEnv:
        """Make one env with no wrappers."""
        factory = self._factory(num_envs)
        kwargs = own_copy(self.kwargs)
        if self.registration is not None:
            restore_registration(self.registration, str(self.env))
        arguments = arguments_of(factory)
        if "num_envs" in arguments:
            kwargs.setdefault("num_envs", num_envs)
        if self.renders and arguments & {"render_mode", "**"}:
            kwargs["render_mode"] = "rgb_array"
        with contained(f"data.env {self.env!r}", BadInput), _simulators_default_device():
            try:
                made = factory(**kwargs)
            except Exception as error:
                given = f" with data.env_kwargs {shareable(self.kwargs)}" if self.kwargs else ""
                cause = why_not_made(str(self.env), error)
                raise BadInput(f"data.env {self.env!r} cannot be made{given}. {cause}") from error
            env = adapt(made, self.info_keys, num_envs, self.time_outs)
        if not _is_env(env):
            raise BadInput(f"data.env {self.env!r} {describe_unknown(env)}")
        _confine_default_device(env)
        if self.autoreset is not None and not _declare(env, self.autoreset) and not self.is_lenient:
            env.close()
            raise BadInput("data.autoreset is only for a vector env that does not say how it resets. Leave it out.")
        return env

    def _of_each_env(self, first: GymEnv, num_envs: int) -> list["EnvMaker"]:
        """Return a maker for each of the envs. `first` is of the first task, and the others must be like it."""
        makers = self.by_task()
        first_name = next(iter(makers))
        for name, maker in makers.items():
            with nullcontext(first) if name == first_name else closing(maker.make(num_envs)) as env:
                if name:
                    check_can_be_mixed(name, env, first_name, first)
                if self.vectorization == "async":
                    env_id = getattr(getattr(env.unwrapped, "spec", None), "id", "")
                    makers[name] = replace(maker, registration=registration_of(env_id))
        return [makers[name] for name in task_of_each_env(self.tasks, num_envs)]

    def _factory(self, num_envs: int) -> Callable[..., object]:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        factory = self.env
        if isinstance(factory, str):
            if (simulator := simulator_factory(factory)) is not None:
                return simulator
            if is_id(factory):
                is_native = self.vectorization == "native" and not self.is_lenient
                return partial(make_native, factory) if is_native else partial(make_single, factory, num_envs)
            factory = resolve("data.env", factory)
            # PettingZoo's envs are known by their module, and that of a turn-based one has no `parallel_env`.
            for name in ("parallel_env", "env") if isinstance(factory, ModuleType) else ("parallel_env",):
                if hasattr(factory, name):
                    return getattr(factory, name)
            if isinstance(factory, ModuleType):
                raise BadInput(
                    f"data.env {self.env!r} is a module with no function called env or parallel_env. Name the class "
                    f"or function in it, as in {self.env}.MyEnv."
                )
        if not callable(factory) or isinstance(factory, TensorEnv):  # as a module, an instance is callable too
            raise BadInput(f"data.env must be an id, or a class or function that makes an env, not {self.env!r}.")
        return factory


def _adapted(makers: Sequence[EnvMaker], index: int) -> gym.Env:
    return Restorable(Adapter(makers[index].single(len(makers)), index, makers[index].info_keys))


@contextmanager
def _blaming(task: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        if not task:
            raise
        raise BadInput(f"In the task {task}: {error}") from error


def _is_env(env: object) -> bool:
    return isinstance(env, gym.Env | VectorEnv) or has_agents(env)


def _declare(env: AnyEnv, autoreset: Autoreset) -> bool:
    """Write the mode into a vector env's metadata, unless it declares another. Return whether that succeeded."""
    if not isinstance(env, VectorEnv):
        return False
    mode, metadata = AutoresetMode[autoreset.upper()], env.metadata
    if not metadata.get("is_mode_assumed") and AutoresetMode(metadata.get("autoreset_mode", mode)) is not mode:
        return False
    note(env, "autoreset_mode", mode)
    return True


def _wrap(env: AnyEnv, choice: Choice) -> AnyEnv:
    with ExitStack() as on_failure:
        on_failure.callback(env.close)
        wrapper, arguments = class_and_arguments("data.wrappers", choice)
        name = to_serializable(wrapper)
        if isinstance(env, VectorEnv) and isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
            raise BadInput(
                f"data.wrappers: {name} wraps a single env, but this is a VectorEnv. Set data.vectorization to sync or "
                "async, or use a vector wrapper, such as those in gymnasium.wrappers.vector."
            )
        try:
            wrapped = wrapper(env, **arguments)
        except Exception as error:
            raise BadInput(f"data.wrappers: {name} cannot be applied ({one_line(error)}).") from error
        if not _is_env(wrapped):
            raise BadInput(f"data.wrappers: {name} gave a {type(wrapped).__name__}, not an env.")
        on_failure.pop_all()
    return wrapped


def _complete_resets(env: AnyEnv) -> None:
    """Let each layer's own `reset` be called with both `seed` and `options`, as every wrapper does."""
    for index in indices_of(env):
        for layer in filter(_is_env, layers_of(env, index)):
            # A compiled method does not show its arguments.
            arguments = arguments_of(layer.reset) if hasattr(getattr(layer, "reset", None), "__code__") else {"**"}
            if "**" not in arguments and (lacking := {"seed", "options"} - arguments):
                replace_method(layer, "reset", partial(_reset_without, lacking, type(layer).__name__, layer.reset))


def _reset_without(
    lacking: set[str], name: str, reset: Callable[..., ResetResult], /, *args: Any, **kwargs: Any
) -> ResetResult:
    """Leave out what `reset` lacks. It can do without the seed, since `Adapter` also seeds the env's generator."""
    if "options" in lacking and kwargs.get("options"):
        raise BadInput(
            f"data.env: {name}.reset takes no options, so it cannot be given {', '.join(map(str, kwargs['options']))}. "
            "Define it as reset(self, *, seed=None, options=None)."
        )
    return reset(*args, **{key: value for key, value in kwargs.items() if key not in lacking})


@contextmanager
def _simulators_default_device() -> Iterator[None]:
    """Run an env's code with the default device that the open envs have set, if any."""
    if not _defaults or torch.get_default_device().type != "cpu":
        yield
        return
    torch.set_default_device(_defaults[-1])
    try:
        yield
    finally:
        torch.set_default_device(None)


def _confine_default_device(env: AnyEnv) -> None:
    """If a default device has been set, apply it only to the calls of this new env, until that is closed.

    Older versions of Genesis call `torch.set_default_device`, and rely on it at every step. Everywhere else, a tensor
    that names no device is meant for the CPU, where the random generators and the envs' arrays are. Closing the last
    such env leaves the process as the simulator had set it.
    """
    device = _defaults[-1] if _defaults else torch.get_default_device()
    if device.type == "cpu":
        return
    torch.set_default_device(None)
    _defaults.append(device)
    for name in ("reset", "step", "render", MASK_METHOD):
        if callable(method := getattr(env, name, None)):
            replace_method(env, name, _simulators_default_device()(method))
    close: Callable[[], None] = _simulators_default_device()(env.close)

    def close_and_release() -> None:
        delattr(env, "close")  # a second call must not release again
        try:
            close()
        finally:
            _defaults.pop()
            if not _defaults:
                torch.set_default_device(device)

    replace_method(env, "close", close_and_release)
