"""Scoring a policy against an opponent, since its return against itself says nothing."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_ppo.core.spaces import Layout, choices_of
from lit_ppo.core.trees import as_tensors, rows_where
from lit_ppo.core.types import Step, Tensors
from lit_ppo.multiagent.joint import RETURNS, REWARD, TURN, agent_specs
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.actor import Actor
from lit_ppo.rollout.episodes import Episode
from lit_ppo.rollout.evaluation import MakePlayer, Player
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, derive_seed, generator


def has_rivals(spec: Any) -> bool:
    return spec.is_turn_based and len(spec.agents) > 1


def against(opponent: Literal["random", "self"] | Policy, policy: Policy) -> MakePlayer:
    """Return the `Player` class for `policy`'s evaluation. Only a turn-based game has an opponent."""
    if opponent == "self" or not has_rivals(policy.spec):
        return Player
    return partial(Match, opponent=opponent if isinstance(opponent, Policy) else None)


def check_same_game(spec: Any, other: Any) -> None:
    if not other.is_turn_based:
        raise BadInput("--opponent was not trained on a turn-based game.")
    ours, theirs = agent_specs(spec.joint), agent_specs(other.joint)
    if list(ours) != list(theirs):
        raise BadInput(f"--opponent has the players {', '.join(theirs)}, but this game has {', '.join(ours)}.")
    for player in (name for name in ours if ours[name] != theirs[name]):
        raise BadInput(f"--opponent's {player} has {theirs[player]}, but in this game it has {ours[player]}.")


class Match(Player):
    """Lets the policy move for one player (its seat), chosen by the game's seed, and the opponent for the others.

    Args:
        opponent: A policy, or None for a random player. `deterministic` applies to it too.
    """

    def __init__(self, policy: Policy, seeds: range, deterministic: bool, opponent: Policy | None) -> None:
        super().__init__(policy, seeds, deterministic)
        self.players, self.first_seed = list(policy.spec.agents), seeds.start
        self.opponent: Callable = RandomPlayer(policy, seeds.start)
        if opponent is not None:
            self.opponent = Actor(opponent, None if deterministic else generator(seeds.start, Stream.OPPONENT))
        self._blank_memory = (lambda _: None) if opponent is None else opponent.blank_memory
        self._returns: Tensor | None = None  # [B, players] so far, for a game that is cut

    def __call__(self, step: Step, memory: Tensor | None) -> Any:
        if self._returns is None:
            games = torch.arange(len(step.first), device=step.first.device)
            self._seats, self._memory = (self.first_seed + games) % len(self.players), self._blank_memory(len(games))
            self._returns = torch.zeros_like(step.obs[REWARD])
        self._returns += step.obs[REWARD]
        action, memory, extras = super().__call__(step, memory)
        theirs, self._memory, _ = self.opponent(step, self._memory)
        is_ours = step.obs[TURN] == self._seats
        return {name: rows_where(is_ours, part, theirs[name]) for name, part in action.items()}, memory, extras

    def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
        """Score the policy's seat. It wins with a return above all others, and draws if it ties the best of them."""
        if cut_at is None or self._returns is None:
            returns = [episode.info[RETURNS][player] for player in self.players]
        else:
            returns = (self._returns + cut_at.obs[REWARD])[episode.env].tolist()
        seat = (self.first_seed + episode.env) % len(self.players)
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
