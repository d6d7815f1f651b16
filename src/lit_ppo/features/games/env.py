"""A PettingZoo `AECEnv` as one Gymnasium env, with the spaces of `joint.py`. One step is one player's move."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np

from lit_ppo.envs.adapter import is_for_scoring
from lit_ppo.envs.infos import OTHER_KEYS, as_info, keys_of_agents, numbers_in
from lit_ppo.envs.spaces.masks import KEY
from lit_ppo.features.agents.base_env import PettingZooEnv
from lit_ppo.features.agents.joint import STATE, by_name
from lit_ppo.features.games.pay import Pay
from lit_ppo.support.errors import BadInput, TrainingError

NEEDS = ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos")


class TurnEnv(PettingZooEnv):
    """Observes only the player whose turn it is. A step's info is that of the player who made the move."""

    is_turn_based = True

    @cached_property
    def _pay(self) -> Pay:
        return Pay(self.pettingzoo_env, is_strict=not is_for_scoring(self))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._restart(seed, options)
        if lacking := [name for name in NEEDS if not hasattr(self.pettingzoo_env, name)]:
            raise BadInput(f"data.env is turn-based, so its reset must set {', '.join(lacking)}.")
        self._moves = 0
        self._playing: set[str] = set()  # who has moved in this game, and has not left it
        self._last_seen: dict[str, Any] = {}  # by each player
        self._pay.start_game()
        obs, info, _ = self._advance({})
        if self._mover is None:
            raise BadInput("data.env has no player who can move after a reset.")
        return obs, info

    def step(self, action: Mapping[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env, mover = self.pettingzoo_env, str(self._mover)
        move = action[mover]
        if self._mask is not None and not self._joint.masks[mover].allows(self._mask, move):
            raise TrainingError(f"The move {move} is illegal: the action mask forbids it to {self._whose_turn()}.")
        try:
            env.step(move)
        except Exception as error:
            error.add_note(f"The move was {move}, by {self._whose_turn()}.")
            raise
        self._moves += 1
        self._playing.add(mover)
        infos = {str(key): as_info(own) for key, own in env.infos.items() if own}
        rewards = self._count(by_name(env.rewards), infos)
        self._pay.add_move(mover, rewards)
        numbers = numbers_in(infos[mover], self._info_keys, mover) if mover in infos else {}
        obs, info, truncated = self._advance(rewards)
        if ended := self._mover is None:
            numbers = self._last_info(numbers) | {OTHER_KEYS: keys_of_agents(infos)}
        return obs, sum(rewards.values()), ended and not truncated, ended and truncated, info | numbers

    def mask_of(self, mover: str, observation: Any) -> np.ndarray | None:
        """Return the mask of the player whose turn it is, if the env gives one."""
        given = self._mask_method() if callable(self._mask_method) else None
        if given is not None and not (isinstance(given, Mapping) and mover in by_name(given)):
            given = {mover: given}  # the method may give just the mover's
        infos = {mover: self.pettingzoo_env.infos.get(self._ids[mover])}
        return self._joint.agent_masks({mover: observation}, infos, [mover], given).get(mover)

    def _advance(self, rewards: dict[str, float]) -> tuple[dict[str, Any], dict[str, Any], bool]:
        """Go on to the next turn. Return the joint observation, the info, and whether some player was truncated.

        If the game pays only through `last()`, what it pays on the way is put in `rewards`.
        """
        env = self.pettingzoo_env
        self._mover, seen = self._remove_finished()
        if only_in_last := self._pay.take_only_in_last():
            rewards |= self._count(only_in_last, {})
        listed = set() if self._mover is None else set(map(str, env.agents))
        for name in self._playing - listed:  # a truncated player with no final observation keeps its last
            key = self._ids[name]
            is_truncated = name in seen or (env.truncations.get(key) and not env.terminations.get(key))
            if is_truncated and seen.get(name) is None:
                seen[name] = self._last_seen[name]
        seen = {name: own for name, own in seen.items() if own is not None}
        truncated = set(seen)
        terminated, active, info = self._playing - listed - truncated, set(), {}
        self._playing &= listed
        if self._mover is not None:
            seen[self._mover], active = env.observe(self._ids[self._mover]), {self._mover}
            self._last_seen[self._mover] = seen[self._mover]
            self._mask = self.mask_of(self._mover, seen[self._mover])
            if self._mask is not None and self._joint.masks[self._mover].find_empty_mask(self._mask[None]):
                raise TrainingError(f"data.env gave an action mask with no legal choice to {self._whose_turn()}.")
            info = {} if self._mask is None else {KEY: self._joint.joint_mask({self._mover: self._mask})}
        flags = {"first": active - self._playing, "terminated": terminated, "truncated": truncated}
        obs = self._joint.observation(seen, rewards, active=active, **flags)
        if self._has_state:
            obs[STATE] = env.state() if seen else self._joint.blank_state
        return obs, info, bool(truncated)

    def _remove_finished(self) -> tuple[str | None, dict[str, Any]]:
        """Return who moves next, if anyone, and the final observations of the players who were truncated meanwhile.

        As in PettingZoo's own loop, a finished player is removed when the env selects it, and gets rewards until then.
        """
        env, final_obs = self.pettingzoo_env, dict[str, Any]()
        while True:
            players, selected = env.agents, env.agent_selection
            terminated, truncated = env.terminations, env.truncations
            going_on = [key for key in players if not (terminated.get(key) or truncated.get(key))]
            if going_on and (selected not in players or str(selected) not in self._ids):
                raise BadInput(f"data.env selects {selected!r}, who is not in both its agents and its possible_agents.")
            for key in [selected] if going_on else players:
                self._pay.settle(key)
            if selected in going_on:
                return str(selected), final_obs
            for key in [selected] if going_on else players:
                if not terminated.get(key):  # after a termination nothing is bootstrapped
                    final_obs[str(key)] = deepcopy(env.observe(key))  # the env may write each into one buffer
            if not going_on:
                return None, final_obs
            env.step(None)
            if selected in env.agents:
                raise BadInput(
                    f"data.env keeps the finished player {selected!r} in its agents after step(None). Start its step "
                    "with PettingZoo's check for a finished player, which calls self._was_dead_step(action)."
                )

    def _whose_turn(self) -> str:
        return f"the player {self._mover!r} at step {self._moves + 1} of a game"
