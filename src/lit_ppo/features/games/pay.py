"""A turn-based game states its rewards twice: in `rewards` after each move, and through `last()` at a player's turn."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lit_ppo.envs.infos import one_number
from lit_ppo.envs.layers import layers_of
from lit_ppo.support.errors import BadInput

TOLERANCE = 1e-4  # of the rewards' size, since a game may add them up in float32
FIRST_GAMES, THEN_EVERY = 16, 16  # which games are compared once `rewards` has paid, since that slows a short game


class Pay:
    """Checks that a player's `rewards` between two of its turns add up to what `last()` pays.

    A game that only ever pays in one of the two is taken at that word.

    Args:
        is_strict: Refuse a game that pays in both, and differently. Otherwise its `rewards` count.
    """

    def __init__(self, game: Any, is_strict: bool) -> None:
        self._game, self._is_strict = game, is_strict
        # The game inside any wrappers, which only pass `agent_selection` on.
        self._selector = next((layer for layer in layers_of(game) if "agent_selection" in vars(layer)), game)
        self._largest_reward = 0.0
        self._has_last_paid = False
        self._paying_games = 0
        self._is_compared = True
        self._difference = ""  # the first one
        self._since_move: dict[str, float] = {}  # the sum of each player's `rewards` since it moved
        self._only_in_last: dict[str, float] = {}

    def start_game(self) -> None:
        """Note what the reset has paid, such as a blind. No move earned that, so it is not trained on."""
        self._paying_games += self._largest_reward > 0
        self._is_compared = self._paying_games < FIRST_GAMES or self._paying_games % THEN_EVERY == 0
        self._since_move = defaultdict(float)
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

    def settle(self, player: Any) -> None:
        """Compare the two at this player's turn, or when it leaves the game."""
        if not self._is_compared or (given := self._ask_last(player)) is None:
            return
        name = str(player)
        paid, expected = one_number(given, "reward", name), self._since_move[name]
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

    def _ask_last(self, player: Any) -> Any:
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
