"""Scoring a policy against an opponent, since its return against itself says nothing."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.spaces.layout import Layout, choices_of
from lit_ppo.features.agents.joint import TURN, agent_specs
from lit_ppo.features.agents.rivals import TeamPlayer
from lit_ppo.networks.policy import Policy
from lit_ppo.networks.rules import Rules
from lit_ppo.rollout.actor import Actor
from lit_ppo.rollout.episodes import Episode
from lit_ppo.rollout.evaluation import MakePlayer, Player
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, derive_seed, generator
from lit_ppo.support.trees import as_tensors, rows_where
from lit_ppo.types import Step, Tensors


def has_rivals(spec: Any) -> bool:
    return spec.is_turn_based and len(spec.agents) > 1


def player_for(spec: Any, rules: Rules, opponent: Policy | None = None) -> MakePlayer:
    """Return how an evaluation's episodes are played. An `opponent` takes the place of that of the rules."""
    if has_rivals(spec) and (opponent is not None or rules.opponent == "random"):
        return partial(Match, opponent=opponent)
    return Player if rules.team is None else TeamPlayer


def check_same_game(spec: Any, other: Any) -> None:
    if not other.is_turn_based:
        raise BadInput("--opponent was not trained on a turn-based game.")
    ours, theirs = agent_specs(spec.joint), agent_specs(other.joint)
    if list(ours) != list(theirs):
        raise BadInput(f"--opponent has the players {', '.join(theirs)}, but this game has {', '.join(ours)}.")
    for player in (name for name in ours if ours[name] != theirs[name]):
        raise BadInput(f"--opponent's {player} has {theirs[player]}, but in this game it has {ours[player]}.")


class Match(TeamPlayer):
    """Lets the policy move for one player (its seat), chosen by the game's seed, and the opponent for the others.

    Args:
        opponent: A policy, which acts by its own rules, or None for a random player.
    """

    def __init__(self, policy: Policy, seeds: range, rules: Rules, opponent: Policy | None) -> None:
        super().__init__(policy, seeds, rules)
        self.players, self.first_seed = list(policy.spec.agents), seeds.start
        self.opponent: Callable = RandomPlayer(policy, seeds.start)
        if opponent is not None:
            noise = None if opponent.rules.deterministic else generator(seeds.start, Stream.OPPONENT)
            self.opponent = Actor(opponent, noise)
        self._blank_memory = (lambda _: None) if opponent is None else opponent.blank_memory
        self._seats: Tensor | None = None

    def seat(self, game: int) -> int:
        places = self.places()
        return places[(self.first_seed + game) % len(places)]

    def __call__(self, step: Step, memory: Tensor | None) -> Any:
        if self._seats is None:
            games = range(len(step.first))
            self._seats = torch.tensor([self.seat(game) for game in games], device=step.first.device)
            self._memory = self._blank_memory(len(games))
        action, memory, extras = super().__call__(step, memory)
        theirs, self._memory, _ = self.opponent(step, self._memory)
        is_ours = step.obs[TURN] == self._seats
        return {name: rows_where(is_ours, part, theirs[name]) for name, part in action.items()}, memory, extras

    def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
        """Score the policy's seat. It wins with a return above all others, and draws if it ties the best of them."""
        returns, seat = self.returns(episode, cut_at), self.seat(episode.env)
        ours = returns.pop(seat)
        best = max(returns)
        own = {"return": ours, "wins": float(ours > best), "draws": float(ours == best), "losses": float(ours < best)}
        margin = {"margin": fmean(ours - other for other in returns)}
        return episode.stats | own | margin | {f"{name}/{self.players[seat]}": value for name, value in own.items()}


class RandomPlayer:
    """Chooses among the legal moves with equal chances, and samples the space of any other kind of action."""

    def __init__(self, policy: Policy, seed: int) -> None:
        self.masks, self.random = policy.masks, np.random.default_rng(derive_seed(seed, Stream.OPPONENT))
        self.spaces: dict[str, Any] = deepcopy(Layout(policy.spec.joint.action, "action").leaves)
        for space in self.spaces.values():
            space.seed(int(self.random.integers(2**31)))

    def __call__(self, step: Step, memory: None) -> tuple[Tensors, None, dict]:
        games, mask, action = len(step.first), step.with_mask(self.masks.size).action_mask, {}
        for name, space in self.spaces.items():
            if mask is not None and name in self.masks.slices:
                legal = mask[:, self.masks.slices[name]].numpy(force=True)
                scores = legal + self.random.random(legal.shape)  # every legal choice is as likely to score highest
                parts = np.split(scores, np.cumsum(choices_of(space))[:-1], axis=1)
                action[name] = np.stack([own.argmax(1) for own in parts], 1).reshape(games, *space.shape) + space.start
            else:
                action[name] = np.stack([space.sample() for _ in range(games)])
        return as_tensors(action, step.first.device), None, {}
