"""A PettingZoo `AECEnv` as one Gymnasium env, with the spaces of `joint.py`. One step is one player's move."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lit_ppo import BadInput
from lit_ppo.features.agents.env import PettingZooEnv
from lit_ppo.features.agents.joint import by_name
from lit_ppo.toolkit import MASK_KEY, TrainingError, as_info, is_for_scoring, layers_of, numbers_in, one_number

if TYPE_CHECKING:
    from pettingzoo import AECEnv

TOLERANCE = 1e-4  # of the rewards' size, since a game may add them up in float32
FIRST_GAMES, THEN_EVERY = 16, 16  # which games are compared once `rewards` has paid, since that slows a short game
NEEDS = ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos")


class TurnEnv(PettingZooEnv):
    """Observes only the player whose turn it is. A step's info is that of the player who made the move."""

    is_turn_based = True

    @cached_property
    def _pay(self) -> "Pay":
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
        env = self.pettingzoo_env
        mover = str(self._mover)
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
        infos = {str(key): as_info(info) for key, info in env.infos.items() if info}
        rewards = self._count(by_name(env.rewards), infos)
        self._pay.add_move(mover, rewards)
        numbers = numbers_in(infos[mover], self._info_keys, mover) if mover in infos else {}
        obs, info, truncated = self._advance(rewards)
        if ended := self._mover is None:
            numbers = self._last_info(numbers, infos)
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
        seen = {name: obs for name, obs in seen.items() if obs is not None}
        truncated = set(seen)
        terminated = self._playing - listed - truncated
        self._playing &= listed
        info = {}
        if (mover := self._mover) is not None:
            seen[mover] = self._last_seen[mover] = env.observe(self._ids[mover])
            self._mask = self.mask_of(mover, seen[mover])
            if self._mask is not None:
                if self._joint.masks[mover].find_empty_mask(self._mask[None]):
                    raise TrainingError(f"data.env gave an action mask with no legal choice to {self._whose_turn()}.")
                info[MASK_KEY] = self._joint.joint_mask({mover: self._mask})
        active = set() if mover is None else {mover}
        obs = self._observation(
            seen, rewards, active=active, first=active - self._playing, terminated=terminated, truncated=truncated
        )
        return obs, info, bool(truncated)

    def _remove_finished(self) -> tuple[str | None, dict[str, Any]]:
        """Return who moves next, if anyone, and the final observations of the players who were truncated meanwhile.

        As in PettingZoo's own loop, a finished player is removed when the env selects it, and gets rewards until then.
        """
        env = self.pettingzoo_env
        final_obs: dict[str, Any] = {}
        while True:
            players, selected = env.agents, env.agent_selection
            terminated, truncated = env.terminations, env.truncations
            going_on = [key for key in players if not (terminated.get(key) or truncated.get(key))]
            if going_on and (selected not in players or str(selected) not in self._ids):
                raise BadInput(f"data.env selects {selected!r}, who is not in both its agents and its possible_agents.")
            due = [selected] if going_on else players
            for key in due:
                self._pay.settle(key)
            if selected in going_on:
                return str(selected), final_obs
            for key in due:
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


class Pay:
    """Checks that a player's `rewards` between two of its turns add up to what `last()` pays.

    A game states its rewards in both. One that only ever pays in one of the two is taken at that word.

    Args:
        is_strict: Refuse a game that pays in both, and differently. Otherwise its `rewards` count.
    """

    def __init__(self, game: "AECEnv", is_strict: bool) -> None:
        self._game = game
        self._is_strict = is_strict
        # The game inside any wrappers, which only pass `agent_selection` on.
        self._selector = next((layer for layer in layers_of(game) if "agent_selection" in vars(layer)), game)
        self._largest_reward = 0.0
        self._has_last_paid = False
        self._paying_games = 0
        self._difference = ""  # the first one
        self._only_in_last: dict[str, float] = {}

    def start_game(self) -> None:
        """Note what the reset has paid, such as a blind. No move earned that, so it is not trained on."""
        self._paying_games += self._largest_reward > 0
        self._is_compared = self._paying_games < FIRST_GAMES or self._paying_games % THEN_EVERY == 0
        self._since_move = defaultdict[str, float](float)  # the sum of each player's `rewards` since it moved
        for player in self._game.agents if any(self._game.rewards.values()) else ():
            self._since_move[str(player)] = one_number(self._ask_last(player) or 0.0, "reward", str(player))

    def add_move(self, mover: str, rewards: Mapping[str, float]) -> None:
        if not self._is_compared:
            return
        self._since_move[mover] = 0.0
        for name, reward in rewards.items():
            if reward:
                self._since_move[name] += reward
                self._largest_reward = max(self._largest_reward, abs(reward))

    def settle(self, player: Hashable) -> None:
        """Compare the two at this player's turn, or when it leaves the game."""
        if not self._is_compared or (given := self._ask_last(player)) is None:
            return
        name = str(player)
        paid = one_number(given, "reward", name)
        expected = self._since_move[name]
        self._has_last_paid |= paid != 0
        if paid != expected and not math.isclose(paid, expected, abs_tol=TOLERANCE * self._largest_reward):
            self._difference = self._difference or (
                f"last() paid the player {name!r} {paid:g}, but its rewards since its last move add up to {expected:g}"
            )
            if not self._largest_reward:
                self._only_in_last[name] = paid - expected
        if self._difference and self._has_last_paid and self._largest_reward and self._is_strict:
            raise BadInput(
                f"data.env pays in two ways that disagree: {self._difference}. Begin each step by clearing rewards and "
                "the mover's _cumulative_rewards, and end it with self._accumulate_rewards()."
            )

    def take_only_in_last(self) -> dict[str, float]:
        """Return what `last()` alone has paid each player since the previous call."""
        paid, self._only_in_last = self._only_in_last, {}
        return paid

    def _ask_last(self, player: Hashable) -> Any:
        """Return what `last()` pays the player, or None if the game does not keep what that reads."""
        game = self._game
        try:
            if player == (selected := game.agent_selection):
                return game.last(observe=False)[1]
            # PettingZoo's own loop would select the player first.
            self._selector.agent_selection = player
            try:
                return game.last(observe=False)[1]
            finally:
                self._selector.agent_selection = selected
        except (AttributeError, KeyError, TypeError):
            return None
