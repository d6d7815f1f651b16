"""Scoring a policy against an opponent, since its return against itself says nothing."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.vector import VectorEnv
from torch import Tensor

from lit_ppo import BadInput, Step
from lit_ppo.features.agents.joint import TURN, agent_specs
from lit_ppo.features.agents.policy import MultiAgentPolicy
from lit_ppo.features.agents.referee import TeamPlayer, TeamReferee
from lit_ppo.toolkit import (
    Acted,
    Actor,
    Episode,
    Layout,
    Player,
    Policy,
    Referee,
    Rules,
    Score,
    Stream,
    Verdict,
    as_tensors,
    choices_of,
    derive_seed,
    generator,
    is_clearly_negative,
    rows_where,
    score_episodes,
)


@dataclass(frozen=True)
class GameReferee(TeamReferee):
    """Has the policy play a match in each episode, unless it has no rival or the rules put it in all seats."""

    def __post_init__(self) -> None:
        if self.opponent is None:
            return
        if not self.opponent.spec.is_turn_based:
            raise BadInput("--opponent was not trained on a turn-based game.")
        ours, theirs = (agent_specs(policy.spec.env_spec) for policy in (self.policy, self.opponent))
        if list(ours) != list(theirs):
            raise BadInput(f"--opponent has the players {', '.join(theirs)}, but this game has {', '.join(ours)}.")
        for player in ours:
            if ours[player] != theirs[player]:
                raise BadInput(f"--opponent's {player} has {theirs[player]}, but in this game it has {ours[player]}.")

    @property
    def takes_opponent(self) -> bool:
        return len(self.policy.spec.agents) > 1

    @property
    def is_match(self) -> bool:
        return self.takes_opponent and (self.opponent is not None or self.rules.opponent == "random")

    def player(self, seeds: range) -> Player:
        return Match(self.policy, seeds, self.rules, self.opponent) if self.is_match else super().player(seeds)

    def describe(self) -> str:
        if not self.is_match:
            return super().describe() + (", in all seats" if self.takes_opponent else "")
        opponent = "a random player" if self.rules.opponent == "random" else self.rules.opponent
        return f"{super().describe()}, in each seat in turn against {opponent}"

    def study(self, envs: VectorEnv, agent_returns: Collection[list[float]]) -> None:
        has_secrets = self.takes_opponent and not envs.metadata.get("perfect_information")
        self.policy.note_env(replace(self.policy.env_notes, must_sample=has_secrets))

    def probe(self, envs: VectorEnv) -> None:
        """A game's policy always has a score."""

    def advice(self, scores: list[Score]) -> str:
        if self.is_match and any(score.stats["return"] for score in scores) and _all_tied(scores):
            return "All players got the same return. If the game is cooperative, set evaluation.opponent to self."
        return ""

    def as_in_training(self) -> Referee:
        return replace(self, rules=self.rules.but(opponent="self"), opponent=None) if self.is_match else self

    def challenge(
        self, champion: dict[str, Any] | None, scores: list[Score], envs: VectorEnv, seeds: range
    ) -> Verdict | None:
        """Play the best policy so far, since the return against a random player soon saturates.

        The later policy takes over unless it is clearly worse. Near perfect play, or in a game of luck, a few games
        could not show that it is better.
        """
        if not self.is_match:
            return None
        if _all_tied(scores):  # as in a cooperative game, where a match would decide nothing
            return None if champion is None else Verdict(is_best=False, champion=champion, metrics={})
        margins = [0.0]
        if champion is not None:
            sampling = self.rules.but(deterministic=False)  # so that the games differ
            opponent = self.policy.frozen_copy(champion)
            opponent.follow(sampling)
            games = score_episodes(replace(self, rules=sampling, opponent=opponent), envs, seeds)
            margins = [game.stats["margin"] for game in games]
        is_best = not is_clearly_negative(margins)
        return Verdict(is_best, self.policy.snapshot() if is_best else champion, {"margin_over_best": fmean(margins)})


class Match(TeamPlayer):
    """Lets the policy move for one player (its seat), chosen by the game's seed, and the opponent for the others.

    Args:
        opponent: A policy, which acts by its own rules, or None for a random player.
    """

    def __init__(self, policy: MultiAgentPolicy, seeds: range, rules: Rules, opponent: Policy | None) -> None:
        super().__init__(policy, seeds, rules)
        self._first_seed = seeds.start
        self._seats: Tensor | None = None  # [B], once B is known
        self._their_memory: Tensor | None = None
        noise = None if opponent is None or opponent.rules.deterministic else generator(seeds.start, Stream.OPPONENT)
        self._opponent = RandomPlayer(policy, seeds.start) if opponent is None else Actor(opponent, noise)

    def seat(self, game: int) -> int:
        return self.places[(self._first_seed + game) % len(self.places)]

    def __call__(self, step: Step, memory: Tensor | None) -> Acted:
        if self._seats is None:
            self._seats = torch.tensor([*map(self.seat, range(len(step.first)))], device=step.first.device)
            if isinstance(self._opponent, Actor):
                self._their_memory = self._opponent.policy.blank_memory(len(step.first))
        action, memory, extras = super().__call__(step, memory)
        theirs, self._their_memory, _ = self._opponent(step, self._their_memory)
        is_ours = step.obs[TURN] == self._seats
        return {name: rows_where(is_ours, part, theirs[name]) for name, part in action.items()}, memory, extras

    def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
        """Score the policy's seat. It wins with a return above all others, and draws if it ties the best of them."""
        seat = self.seat(episode.env)
        others = self.returns(episode, cut_at)
        ours = others.pop(seat)
        best = max(others)
        result = {
            "return": ours,
            "wins": float(ours > best),
            "draws": float(ours == best),
            "losses": float(ours < best),
        }
        player = list(self.policy.spec.agents)[seat]
        by_seat = {f"{name}/{player}": value for name, value in result.items()}
        return episode.stats | result | {"margin": fmean(ours - other for other in others)} | by_seat


class RandomPlayer:
    """Chooses among the legal moves with equal chances, and samples the space of any other kind of action."""

    def __init__(self, policy: Policy, seed: int) -> None:
        self.masks = policy.masks
        self.random = np.random.default_rng(derive_seed(seed, Stream.OPPONENT))
        self.spaces = deepcopy(Layout(policy.spec.env_spec.action, "action").leaves)
        for space in self.spaces.values():
            space.seed(int(self.random.integers(2**31)))

    def __call__(self, step: Step, memory: Tensor | None) -> Acted:
        games = len(step.first)
        mask = step.with_mask(self.masks.size).action_mask
        action = {}
        for name, space in self.spaces.items():
            if mask is not None and isinstance(space, Discrete | MultiDiscrete):
                legal = mask[:, self.masks.slices[name]].numpy(force=True)
                scores = legal + self.random.random(legal.shape)  # every legal choice is as likely to score highest
                parts = np.split(scores, np.cumsum(choices_of(space))[:-1], axis=1)
                choices = np.stack([part.argmax(1) for part in parts], axis=1)
                action[name] = choices.reshape(games, *space.shape or ()) + space.start
            else:
                action[name] = np.stack([space.sample() for _ in range(games)])
        return as_tensors(action, step.first.device), None, {}


def _all_tied(scores: list[Score]) -> bool:
    return not any(score.stats["margin"] for score in scores)
