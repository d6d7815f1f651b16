"""What the Gymnasium envs that wrap PettingZoo's have in common: the spaces of `joint.py`, seeding and totals."""

import inspect
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from lit_ppo.envs.infos import ALWAYS, SUCCESS, one_number, success_of, with_defaults
from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.envs.spaces.masks import MASK_SOURCE, METHOD
from lit_ppo.envs.spaces.padded_spaces import padded_space
from lit_ppo.features.agents.joint import RETURNS, JointObservations, joint_spec
from lit_ppo.support.errors import BadInput, one_line

BOARD_GAMES = ("chess", "connect_four", "go", "tictactoe")  # those of PettingZoo's games that hide nothing


class PettingZooEnv(gym.Env):
    """Wraps a PettingZoo env. Its reward is the sum over the agents, and its episode ends when no agent is left.

    Args:
        with_state: Whether a critic wants `state()`.
        info_keys: The entries of the agents' infos to pass on, and how each is reduced over an episode.
        max_items: What Sequences and Graphs are padded to. Only the spaces are padded here, and not the observations.
    """

    is_turn_based = False

    def __init__(
        self, env: Any, with_state: bool, info_keys: Mapping[str, str] = ALWAYS, max_items: int | None = None
    ) -> None:
        self.pettingzoo_env, self._info_keys = env, with_defaults(info_keys)
        try:
            self._ids = {str(agent): agent for agent in env.possible_agents}
            specs = {name: Spec(env.observation_space(key), env.action_space(key)) for name, key in self._ids.items()}
        except (AttributeError, TypeError, KeyError) as error:
            raise BadInput(
                "data.env must have possible_agents, observation_space(agent) and action_space(agent) "
                f"({one_line(error)})."
            ) from error
        if not specs or len(specs) < len(env.possible_agents) or "" in specs:
            raise BadInput(f"data.env: possible_agents must be different names, not {env.possible_agents}.")
        for name, spec in specs.items():
            if not (isinstance(spec.observation, gym.Space) and isinstance(spec.action, gym.Space)):
                raise BadInput(f"data.env: the agent {name!r} must have Gymnasium spaces, not {spec[:2]}.")
        if not _accepts(env.reset, seed=0, options=None):
            raise BadInput("data.env must have PettingZoo's reset(self, seed=None, options=None).")
        self._mask_method = getattr(env, METHOD, None)
        if callable(self._mask_method) and not _accepts(self._mask_method):
            raise BadInput(f"data.env: {METHOD}() must take no argument, and give a dict by agent.")
        metadata = getattr(env, "metadata", None) or {}
        is_board_game = str(metadata.get("name")).rpartition("_v")[0] in BOARD_GAMES
        shows_all = bool(metadata.get("perfect_information", is_board_game))
        self.metadata = {"render_fps": metadata.get("render_fps"), "perfect_information": shows_all}
        state_space = self._state_space() if with_state else None
        spec = joint_spec(specs, state_space, self.is_turn_based)
        spec = spec._replace(observation=padded_space(spec.observation, max_items))
        self.observation_space, self.action_space = spec.observation, spec.action
        self._joint, self._has_state = JointObservations(spec, metadata.get(MASK_SOURCE)), state_space is not None

    @property
    def np_random(self) -> np.random.Generator:
        """Return the wrapped env's own generator if it can be found, since a checkpoint saves its state."""
        return self._own_generator() or super().np_random

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        self._np_random = value

    def render(self) -> Any:
        return self.pettingzoo_env.render()

    def close(self) -> None:
        self.pettingzoo_env.close()

    def _restart(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Reset the wrapped env and the totals, and return what its `reset` gave."""
        gym.Env.reset(self, seed=seed)
        own, result = self._own_generator(), None
        generator = own or super().np_random
        if seed is not None or own is not None:
            result = self.pettingzoo_env.reset(seed=seed, options=options)
        # PettingZoo has no standard place for an env's generator. If it cannot be found, or the reset has just replaced
        # it with an unseeded one, seed every episode so that the run is repeatable.
        if seed is None and (own is None or own is not self._own_generator()):
            result = self.pettingzoo_env.reset(seed=int(generator.integers(2**31)), options=options)
        self._returns = dict.fromkeys(self._ids, 0.0)
        self._successes: dict[str, float] = {}  # each agent's latest report
        return result

    def _count(self, rewards: Mapping[str, Any], infos: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
        """Add a step's rewards and successes to the episode's, and return the rewards as numbers."""
        numbers = {name: one_number(rewards[name], "reward", name) for name in self._ids if name in rewards}
        for name, reward in numbers.items():
            self._returns[name] += reward
        self._successes |= {name: found for name in infos if (found := success_of(infos[name])) is not None}
        return numbers

    def _last_info(self, info: dict[str, Any]) -> dict[str, Any]:
        success = {SUCCESS: fmean(self._successes.values())} if self._successes else {}
        return success | info | {RETURNS: dict(self._returns)}

    def _state_space(self) -> gym.Space | None:
        """Return the state's space, or None if the env has no `state()`, which only calling it can tell."""
        if not hasattr(self.pettingzoo_env, "state"):
            return None
        self.pettingzoo_env.reset(seed=0)
        # Some envs have a plain attribute called `state`, which a wrapper's `state()` would try to call.
        layers: Any = (self.pettingzoo_env, getattr(self.pettingzoo_env, "unwrapped", None))
        if not all(callable(own.state) for own in layers if hasattr(own, "state")):
            return None
        try:
            state = self.pettingzoo_env.state()
        except NotImplementedError:
            return None
        except AttributeError as error:
            if error.name != "metadata":  # PettingZoo reads `metadata` for its NotImplementedError's message
                raise
            return None
        if state is None:
            return None
        if isinstance(space := getattr(self.pettingzoo_env, "state_space", None), gym.Space):
            return space
        if np.asarray(state).dtype.kind not in "biuf":
            raise BadInput("data.env: a state() that is not an array of numbers needs a state_space.")
        return Box(-np.inf, np.inf, np.shape(state))

    def _own_generator(self) -> np.random.Generator | None:
        """Return the generator that the env, or a Gymnasium env inside it, holds, if there is exactly one."""
        parts = vars(getattr(self.pettingzoo_env, "unwrapped", self.pettingzoo_env)).values()
        holders = [part for part in parts if isinstance(part, (np.random.Generator, gym.Env))]
        candidates = (part.np_random if isinstance(part, gym.Env) else part for part in holders)
        found = {id(part): part for part in candidates if isinstance(part, np.random.Generator)}
        return found.popitem()[1] if len(found) == 1 else None


def _accepts(function: Callable[..., Any], **arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True
