"""Restoring an env in mid-episode by replaying the episode.

Pickling is no alternative: it silently loses MuJoCo's and ALE's state, fails for Box2D, and would put code in the
checkpoint.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from operator import methodcaller
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from lit_ppo.envs.infos import Options, ResetResult, StepResult
from lit_ppo.envs.inspection import ABILITIES, Abilities, separate_envs, time_limit
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.envs.spaces.masks import MASK_KEY
from lit_ppo.envs.wrapper_state import StatefulWrappers, Watch, encode
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.packing import classes_near, needs_of, pack, unpack
from lit_ppo.support.trees import map_tensors, own_copy, to_serializable

MAX_REPLAY_STEPS = 50_000  # per env; it also bounds the memory that an endless episode takes


class CannotRestore(RuntimeError):
    """The envs cannot be put back where they were. The message says why."""


class Restorable(gym.Wrapper):
    """Records the actions, each reset's options, and the state of the RNG, wrappers and emulator before that reset.

    To restore, give a `snapshot()` to `restore_at_reset` and call `reset`; then `restore_problem` is None or says what
    went wrong. It goes through `reset` so that a vector env around this one picks up the observation and the mask.
    """

    _obs: Any
    _info: dict[str, Any]

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.metadata = {**env.metadata, ABILITIES: Abilities(has_separate_envs=True, seeds_each_env=True)}
        self._to_restore: dict[str, Any] | None = None
        self.restore_problem: str | None = None
        self._sits_out = False
        self._wrappers = StatefulWrappers(env)
        self._watch = Watch(env)
        # For the functions of `wrapper_state.py`, which may be in another process.
        self.wrapper_names = list(self._wrappers.by_name)
        self.save_wrappers, self.load_wrappers = self._wrappers.save, self._wrappers.load
        self.wrappers_needed = self._watch.needed
        self._seed: int | None = None
        self._observations = Layout(env.observation_space, "obs")
        self._action_layout = Layout(env.action_space, "action")

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        self._sits_out = False
        if self._to_restore is not None:
            snapshot, self._to_restore = self._to_restore, None
            self.restore_problem = self._replay(snapshot)
            return self._obs, self._info
        self._seed = self._seed if seed is None else seed
        self._start: dict[str, object] = {
            "seed": self._seed,
            "seeded": seed is not None,
            "options": deepcopy(options) if options else None,
            "start_rng": self._rng_state() if seed is None else None,
            "emulator": self._emulator_state() if seed is None else None,
        }
        self._start_wrappers = self._wrappers.copy()
        self._actions: list[Any] = []
        self._return = 0.0
        self._obs, self._info = self.env.reset(seed=seed, options=options)
        return self._obs, self._info

    def step(self, action: Any) -> StepResult:
        if self._sits_out:
            return self._obs, 0.0, False, False, self._info
        if len(self._actions) <= MAX_REPLAY_STEPS:
            if type(action) is np.ndarray:
                self._actions.append(action.copy())
            else:
                self._actions.append(action if isinstance(action, np.generic) else own_copy(action))
        watch = self._watch
        result = watch.step(action) if watch.idle and watch.is_due() else self.env.step(action)
        self._obs, reward, _, _, self._info = result
        self._return += float(reward)
        return result

    def sit_out(self, sits_out: bool) -> None:
        """Say whether to pass over the steps from now on, as while other envs finish their episodes."""
        self._sits_out = sits_out

    def restore_at_reset(self, snapshot: dict[str, Any]) -> None:
        self._to_restore = snapshot

    def snapshot(self) -> dict[str, Any]:
        """Return what a replay needs, as arrays, since tensors would leave a worker through shared memory."""
        if len(self._actions) > MAX_REPLAY_STEPS:
            return {"problem": f"an episode is longer than the {MAX_REPLAY_STEPS:,} steps that are replayed"}
        return self._start | {
            "wrappers": encode(self._start_wrappers),
            "actions": self._action_layout.stack(self._actions),
            "end": self._end_state(),
        }

    def time_limit(self) -> int | None:
        return time_limit(self.env)

    def _rng_state(self) -> Mapping[str, Any] | None:
        rng = self.np_random
        return rng.bit_generator.state if isinstance(rng, np.random.Generator) else None  # old envs have a RandomState

    def _emulator_state(self) -> np.ndarray | None:
        ale = getattr(self.unwrapped, "ale", None)
        if ale is None or not type(ale).__module__.startswith("ale_py"):
            return None
        return np.frombuffer(ale.cloneState(include_rng=True).serialize(), np.uint8)

    def _end_state(self) -> dict[str, Any]:
        """Return what a replay must reproduce."""
        obs = self._observations.flatten(self._obs)
        return {"obs": obs, "mask": self._info.get(MASK_KEY), "return": self._return, "rng": repr(self._rng_state())}

    def _replay(self, snapshot: dict[str, Any]) -> str | None:
        self._wrappers.load(wrappers := snapshot.get("wrappers", {}))
        # The first seed may have fixed things that later resets leave alone.
        self.reset(seed=snapshot.get("seed"), options=snapshot.get("options"))
        if "problem" in snapshot:
            return snapshot["problem"]
        differs = "replaying an episode gave another result, so the env has state that is not in its `state_dict`"
        try:
            if snapshot["start_rng"] is not None:
                self.np_random.bit_generator.state = snapshot["start_rng"]
            if snapshot["emulator"] is not None:
                ale = self.get_wrapper_attr("ale")
                ale.restoreState(type(ale.cloneState())(snapshot["emulator"].tobytes()))
            if not snapshot["seeded"]:
                self._wrappers.load(wrappers)
                self.reset(options=snapshot.get("options"))
            actions = {name: part.copy() for name, part in snapshot["actions"].items()}
            for parts in zip(*actions.values(), strict=True):
                if any(self.step(self._action_layout.unflatten(dict(zip(actions, parts, strict=True))))[2:4]):
                    return differs
        except Exception as error:  # an env that has drifted may refuse an action that was legal at the time
            return f"replaying an episode raised {one_line(error)}"
        saved, now = snapshot["end"], self._end_state()
        pairs = [(saved["obs"][name], part) for name, part in now["obs"].items()]
        pairs += [(saved[key], now[key]) for key in ("mask", "return", "rng")]
        return None if all(np.array_equal(*pair) for pair in pairs) else differs


def snapshots_of(envs: VectorEnv) -> list[dict[str, Any]] | None:
    """Return each env's snapshot as a checkpoint holds it, or None if they cannot be replayed."""
    if not (separate := separate_envs(envs)):
        return None
    snapshots = separate.call("snapshot")
    return [to_serializable(snapshot) | {"options": pack_options(snapshot.get("options"))} for snapshot in snapshots]


def replay_episodes(envs: VectorEnv, snapshots: list[dict[str, Any]] | None, reset: Callable[[], None]) -> None:
    """Put each env back where it was, during a call of `reset`."""
    if not isinstance(snapshots, list) or not (separate := separate_envs(envs)):
        raise CannotRestore("an env that comes as a VectorEnv cannot be replayed")
    if len(snapshots) != envs.num_envs:
        raise CannotRestore(f"the checkpoint has {len(snapshots)} envs a rank and this run has {envs.num_envs}")
    arguments = [
        (map_tensors(methodcaller("numpy"), saved) | {"options": unpack(saved.get("options"))},) for saved in snapshots
    ]
    separate.call_each("restore_at_reset", arguments)
    reset()
    if problem := next(filter(None, separate.call("restore_problem")), None):
        raise CannotRestore(problem)


def pack_options(options: Options | None) -> Any:
    """Pack a reset's options for a checkpoint, and refuse any that could not be read back."""
    packed, classes = pack(options), classes_near([])
    for need in needs_of(packed):
        if need.kind not in ("class", "factory") or need.name not in classes:
            raise BadInput(f"reset_options cannot hold a {need.name}: use numbers, text, arrays and containers.")
    return packed
