"""The data side of self-imitation (Oh et al. 2018): finished episodes go into a replay, and batches come out."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lit_ppo.batch import ReplayBatch, Segment, Step, as_tensors, map_tensors
from lit_ppo.data.replay import Columns, PrioritizedReplay
from lit_ppo.data.stitcher import Stitcher
from lit_ppo.data.targets import Targets
from lit_ppo.distributed import gather, rank
from lit_ppo.errors import BadInput, choice, count, number
from lit_ppo.lagrangian import keeps_limit
from lit_ppo.metrics import Row, by_team
from lit_ppo.networks.policy import Policy, teams_of
from lit_ppo.networks.teams import Teams
from lit_ppo.plain import differs
from lit_ppo.returns import accumulate, discounted_returns

log = logging.getLogger(__name__)

Admit = Literal["positive", "all"]


@dataclass
class ReplayConfig:
    """The replay of past episodes. Setting it, or any of its keys, turns self-imitation on.

    Args:
        capacity: The most steps that each process stores.
        alpha: Steps are drawn in proportion to their priority to this power. 0 is uniform.
        beta: How far importance weights undo that preference, from 0 to 1.
        batch_size: Steps in one process's replay batch.
        updates: Replay batches in an epoch, after the PPO passes.
        min_size: The stored steps at which they begin.
        admit: Which finished episodes are stored: those with a `positive` reward at some step, or `all`.
    """

    capacity: int = 50_000
    alpha: float = 0.6
    beta: float = 0.1
    batch_size: int = 512
    updates: int = 10
    min_size: int = 100
    admit: Admit = "positive"

    def __post_init__(self) -> None:
        self.capacity = count("data.replay.capacity", self.capacity)
        self.alpha = number("data.replay.alpha", self.alpha, 0, 1)
        self.beta = number("data.replay.beta", self.beta, 0, 1)
        self.batch_size = count("data.replay.batch_size", self.batch_size)
        self.updates = count("data.replay.updates", self.updates, low=0, high=1_000_000)
        self.min_size = count("data.replay.min_size", self.min_size, low=0)
        self.admit = choice("data.replay.admit", self.admit, get_args(Admit))
        if self.min_size > self.capacity:
            raise BadInput(
                f"data.replay.min_size is {self.min_size:,}, more than data.replay.capacity = {self.capacity:,}, so "
                "nothing would ever be replayed."
            )


class Imitation:
    """One team's replay on one rank, and the unfinished episodes that may yet enter it. Both are in the host's memory.

    Args:
        task: The settings, by key, that what is stored depends on. A replay that was saved under others is not loaded.
        patience: The env steps without a new episode after which `warn_if_idle` warns.
        cost_limit: Episodes that cost more are not stored.
    """

    def __init__(
        self,
        config: ReplayConfig,
        targets: Targets,
        task: dict[str, Any],
        patience: float = math.inf,
        cost_limit: float | None = None,
    ) -> None:
        self.config, self.targets, self.task = config, targets, task
        self.replay = PrioritizedReplay(config.capacity, config.alpha, config.beta)
        self.patience, self.cost_limit = patience, cost_limit
        self._admitted = False  # since `warn_if_idle` was last called
        self._waits_since: float | None = None  # in env steps
        self.drop_unfinished()

    def drop_unfinished(self) -> None:
        # A return depends only on later rewards, so steps that the ring would overwrite at once need not be held.
        self._stitcher = Stitcher(longest=self.config.capacity)
        self._so_far = torch.zeros(4, 1, dtype=torch.float64)  # each stream's sums in `_totals`

    def add(self, segment: Segment) -> None:
        """Store the episodes that end in `segment`."""
        policy, gamma = self.targets.policy, self.targets.gamma
        reward, self._team = self.targets.unscaled_reward(segment), segment.step.team
        # A time limit is no ending: what would have followed counts as part of the last reward.
        reward = reward + gamma * self.targets.value_at_cuts(segment)[..., 0] * policy.reward_normalizer.std
        columns, reward, ended = map_tensors(Tensor.cpu, (self._columns(segment), reward, segment.ended))
        self._stand_in = map_tensors(lambda column: column[0, :1].clone(), columns)

        score, admitted = self._totals(segment)
        steps = {"columns": columns, "reward": reward, "ended": ended, "score": score, "admitted": admitted}
        steps = self._stitcher.add(steps, segment.step.active.cpu(), ended)
        ended = steps["ended"]
        episodes = steps["columns"] | {
            "returns": discounted_returns(steps["reward"].double(), ended, gamma).float(),
            "score": torch.where(ended, steps["score"], -math.inf),  # only an episode's last step has it
        }
        episode = ended.cumsum(0) - ended.long()
        episodes = map_tensors(itemgetter(steps["admitted"][ended][episode]), episodes)
        self._admitted |= len(episodes["returns"]) > 0
        self.replay.add(episodes)

    def batches(self, generator: torch.Generator) -> Iterator[ReplayBatch]:
        """Each is drawn only once the one before has been trained on, and so with its new priorities."""
        updates = self.config.updates if len(self.replay) >= max(self.config.min_size, 1) else 0
        for update in range(max(gather(updates))):
            if update < updates:
                steps, slots, weight = self.replay.sample(self.config.batch_size, generator)
            else:  # the other ranks wait for this one's gradient, so it gives them one of zero
                steps, slots, weight = self._stand_in | {"returns": torch.zeros(1)}, None, torch.zeros(1)
            yield self._batch(steps, slots, weight)

    def warn_if_idle(self, env_steps: int) -> None:
        """Once, and only if no rank has admitted anything."""
        if any(gather(self._admitted)) or self._waits_since is None:
            self._admitted, self._waits_since = False, env_steps
        elif (waited := env_steps - self._waits_since) >= self.patience and rank() == 0:
            self.patience = math.inf
            rule = " and had a positive reward. If the task has none, set data.replay.admit to all"
            limit = "" if self.cost_limit is None else " within model.lagrangian.cost_limit"
            replay = f"the replay of {self._team}" if self._team else "the replay"
            log.warning(
                f"Nothing has entered {replay} for {waited:,} steps, so there is nothing new to imitate. It takes only "
                f"episodes that have ended{limit}{rule * (self.config.admit == 'positive')}."
            )

    def metrics(self) -> Row:
        """Over all ranks."""
        scores = self.replay.steps.get("score", torch.tensor([-math.inf]))
        steps, episodes, best = zip(
            *gather((len(self.replay), int((scores > -math.inf).sum()), scores.max().item())), strict=True
        )
        return {
            "sil/stored_steps": sum(steps),
            "sil/stored_episodes": sum(episodes),
            "sil/best_return": max(best) if sum(episodes) else None,
        }

    def state_dict(self) -> dict[str, Any]:
        unfinished = {"held": self._stitcher.held, "so_far": self._so_far}
        return {"task": self.task, "replay": self.replay.state_dict(), **unfinished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [key for key, value in self.task.items() if differs(state["task"][key], value)]:
            log.warning(f"The replay starts empty: its returns were earned under another {' and '.join(changed)}.")
            return
        self.replay.load_state_dict(state["replay"])
        self._stitcher.held, self._so_far = map_tensors(Tensor.cpu, (state["held"], state["so_far"]))

    def _columns(self, segment: Segment) -> Columns:
        """What the ring keeps of each step. It has a mask even if the env has given none, since a later step may."""
        step, choices = segment.step, self.targets.policy.masks.size
        seen = {"obs": step.obs, "first": step.first, "action_mask": step.mask_or_all(choices) if choices else None}
        return seen | {"memory": segment.extras.get("memory"), "action": self.targets.samples(segment)}

    def _totals(self, segment: Segment) -> tuple[Tensor, Tensor]:
        """At each step, its episode's raw return so far, and whether it would be admitted if it ended there.

        An episode that began before the replay did has no known return or cost, so it gets -inf and breaks any limit.
        """
        reward, cost, first = segment.reward.cpu().double(), segment.cost.cpu(), segment.step.first.cpu()
        totals = accumulate(
            torch.stack([reward, reward > 0, cost, first], dim=1), (~first).double()[:, None], self._so_far
        )
        self._so_far = totals[-1].clone()
        score, positives, costs, starts = totals.unbind(1)
        admitted = (positives > 0) | (self.config.admit == "all")
        if self.cost_limit is not None:
            admitted &= (starts > 0) & keeps_limit(costs, self.cost_limit)
        return torch.where(starts > 0, score, -math.inf).float(), admitted

    def _batch(self, steps: Columns, slots: Tensor | None, weight: Tensor) -> ReplayBatch:
        policy = self.targets.policy
        if policy.device.type != "cpu":
            steps, weight = as_tensors((steps, weight), policy.device)
        active = torch.full_like(steps["first"], slots is not None)
        step = Step(steps["obs"], steps["first"], active, steps["action_mask"], self._team)
        returns = policy.value_normalizer(steps["returns"] / policy.reward_normalizer.std)  # by today's statistics
        step, action, returns, weight = map_tensors(
            methodcaller("unsqueeze", 0), (step, steps["action"], returns, weight)
        )
        prioritize, is_full = partial(self._prioritize, slots), weight.numel() == self.config.batch_size
        return ReplayBatch(step, steps["memory"], action, returns, weight, prioritize, is_full)

    def _prioritize(self, slots: Tensor | None, priorities: Tensor) -> None:
        if slots is not None:
            # A NaN is in the loss too, and stops all ranks at the epoch's end with the term's name.
            self.replay.update_priorities(slots, priorities.detach().flatten().nan_to_num())


def imitators(policy: Policy) -> Mapping[str, Policy]:
    """Who has a replay: each team. HAPPO's agents have one return and one critic, so they imitate together."""
    return {"": policy} if isinstance(policy, Teams) and policy.spec.method == "happo" else teams_of(policy)


def replay_metrics(imitations: dict[str, Imitation], env_steps: int) -> Row:
    """The epoch's columns, after any warnings that are due."""
    for imitation in imitations.values():
        imitation.warn_if_idle(env_steps)
    rows = {team: imitation.metrics() for team, imitation in imitations.items()}
    return by_team(rows, {"sil/stored_steps": sum, "sil/stored_episodes": sum, "sil/best_return": max})
