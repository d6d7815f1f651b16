"""A reward that is learnt from demonstrations: GAIL (Ho and Ermon 2016), with the losses of AMP (Peng et al. 2021)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from lit_ppo import BadInput, RewardSignal, RunningMoments, Segment
from lit_ppo.features.imitation.datasets import Episode, read_episodes
from lit_ppo.toolkit import (
    Layout,
    Moments,
    Plan,
    Row,
    Tensors,
    check_weights,
    choices_by_path,
    count,
    full_precision,
    number,
    positive,
    stack_ranks,
    to_vectors,
)

BATCH_SIZE = 256  # of the expert's transitions, and as many of the policy's
MAX_GRAD_NORM = 1.0
CLIP = 10.0  # of the standardised inputs
OLD_STEPS, OLD_NUMBERS = 20_000, 2**23  # the most that are kept of the policy's earlier transitions
ENDING_STEPS = 20  # a termination is drawn as often as so many other steps, since it is paid for many
ENDING_FLAG = 3.0  # its input is this large, so that the gradient penalty lets it count
LONGEST_ENDING = 1000  # the steps that it is paid for, with no discount
URGE = 2.0  # is added to D at a termination, times the logarithm of how much more often the expert has one
RATE_STEP = 0.3  # of the moving average of how often the policy terminates


class GAIL(RewardSignal):
    """Pays for each transition by how much a discriminator takes it for the expert's.

    The discriminator D is regressed to +1 on the expert's transitions and to -1 on the policy's, and the reward is
    max(0, 1 - (D - 1)^2 / 4). That is never negative, which would teach a policy to put off every ending. So a
    termination is paid as if it repeated for ever, like the absorbing state of Kostrikov et al. 2019: much if it is
    like the expert's, and otherwise nothing. A few demonstrations have too few endings for D to learn how often they
    come, so D is also shifted there by how the two rates compare.

    Args:
        demonstrations: A Minari dataset's folder or id. Its rewards are not used.
        actions: Whether the discriminator sees the action too, and not only the observations before and after it.
        weight: Multiplies the reward, which is added to the env's.
        updates: The discriminator's gradient steps in each epoch.
        learning_rate: That of its own Adam.
        gradient_penalty: The weight of the penalty on its slope at the expert's transitions.
        hidden_size: The width of its two layers.
    """

    def __init__(
        self,
        demonstrations: str,
        actions: bool = False,
        weight: float = 1.0,
        updates: int = 8,
        learning_rate: float = 1e-3,
        gradient_penalty: float = 10.0,
        hidden_size: int = 128,
    ) -> None:
        super().__init__()
        if not isinstance(actions, bool):
            raise BadInput(f"gail's actions must be true or false, not {actions!r}.")
        self.demonstrations = str(demonstrations)
        self.sees_actions = actions
        self.weight = positive("gail's weight", weight)
        self.updates = count("gail's updates", updates)
        self.learning_rate = positive("gail's learning_rate", learning_rate)
        self.gradient_penalty = number("gail's gradient_penalty", gradient_penalty)
        self.hidden_size = count("gail's hidden_size", hidden_size, high=4096)
        self.ending_steps = 1.0
        self.row: Row = {}

    def setup(self) -> None:
        key, spec = f"model.signals.{self.name}", self.policy.spec._replace(ids=0)  # no dataset has an agent's id
        if spec.action is None:
            raise BadInput(f"{key} needs each agent's own observations. Set data.multi_agent.method to ippo.")
        self._observations = choices_by_path(spec.leaves)
        self._actions = choices_by_path(Layout(spec.action, "action").leaves)
        masks = self.policy.masks if self.sees_actions else None
        episodes = read_episodes(f"{key}.demonstrations", self.demonstrations, spec, masks)
        self.expert = torch.cat([self._of_episode(episode) for episode in episodes])

        inputs, size = self.expert.shape[1], self.hidden_size
        check_weights(inputs * size, f"{key}.hidden_size")
        layers = [nn.Linear(inputs, size), nn.ReLU(), nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 1)]
        self.discriminator = nn.Sequential(*layers)
        self.optimizer = torch.optim.Adam(self.discriminator.parameters(), self.learning_rate, fused=True)
        self.statistics = RunningMoments((inputs - 1,), across_ranks=True)
        self.old = self.expert[:0]  # an even sample of the policy's earlier transitions
        self.ending_rate = 0.0  # the share of the policy's recent steps that terminate
        self.rollouts = 0

    def follow_plan(self, plan: Plan) -> None:
        self.ending_steps = 1 / max(1 - plan.targets.gamma, 1 / LONGEST_ENDING)

    def reward(self, segment: Segment) -> Tensor:
        obs, next_obs, action = (
            {name: part.flatten(0, 1) for name, part in parts.items()}
            for parts in (segment.step.obs, segment.next_obs, segment.action)
        )
        transitions = self._transitions(obs, next_obs, action, segment.terminated.flatten())
        fresh = transitions[segment.step.active.flatten()]
        with full_precision(fresh.device):
            self._observe(fresh)
            self._train(fresh)
            score = self.discriminator(self._standardized(transitions)).view_as(segment.reward)
        self._keep_some(fresh)
        score = torch.where(segment.terminated, score + self._urge_to_end(), score)
        reward = 1 - (score.clamp(-1, 1) - 1).square() / 4
        return reward * torch.where(segment.terminated, self.ending_steps, 1.0)

    def discriminator_loss(self, expert: Tensor, policy: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss on [N, inputs] transitions of each (AMP's equation 8), and D's mean on each."""
        expert = expert.requires_grad_()
        of_expert, of_policy = self.discriminator(expert), self.discriminator(policy)
        (slope,) = torch.autograd.grad(of_expert.sum(), expert, create_graph=True)
        error = (of_expert - 1).square().mean() + (of_policy + 1).square().mean()
        penalty = slope.square().sum(1).mean()
        return error + self.gradient_penalty / 2 * penalty, torch.stack([of_expert.mean(), of_policy.mean()]).detach()

    def metrics(self) -> Row:
        return self.row

    def get_extra_state(self) -> dict[str, Any]:
        """The demonstrations are not saved, since a resume reads them again."""
        return {
            "optimizer": self.optimizer.state_dict()["state"],
            "statistics": self.statistics.state_dict(),
            "old": self.old,
            "ending_rate": self.ending_rate,
            "rollouts": self.rollouts,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        self.statistics.load_state_dict(state["statistics"])
        self.old = state["old"]
        self.ending_rate = state["ending_rate"]
        self.rollouts = state["rollouts"]

    def _of_episode(self, episode: Episode) -> Tensor:
        obs = {name: torch.tensor(part) for name, part in episode.obs.items()}
        action = {name: torch.tensor(part) for name, part in episode.action.items()}
        before = {name: part[:-1] for name, part in obs.items()}
        after = {name: part[1:] for name, part in obs.items()}
        terminated = torch.zeros(len(episode.reward), dtype=torch.bool)
        terminated[-1] = episode.terminated
        return self._transitions(before, after, action, terminated)

    def _transitions(self, obs: Tensors, next_obs: Tensors, action: Tensors, terminated: Tensor) -> Tensor:
        """Return [N, inputs]. The last is whether it terminated, after which an observation may be invalid."""
        before, after = (to_vectors(self._observations, parts) for parts in (obs, next_obs))
        actions = [to_vectors(self._actions, action)] if self.sees_actions else []
        change = (after - before).masked_fill(terminated[:, None], 0.0)  # a small one would vanish beside `before`
        return torch.cat([before, change, *actions, terminated[:, None]], dim=1)

    def _observe(self, fresh: Tensor) -> None:
        self.expert, self.old = self.expert.to(fresh.device), self.old.to(fresh.device)
        both = torch.cat([fresh, self.expert[torch.randint(len(self.expert), (len(fresh),))]])
        self.statistics.observe(both[:, :-1])
        self.ending_rate += RATE_STEP * (Moments.of(fresh[:, -1]).mean.item() - self.ending_rate)
        self._mean, self._scale = (
            part.float().to(fresh.device) for part in (self.statistics.mean, self.statistics.scale())
        )

    def _urge_to_end(self) -> float:
        """Return above 0 while the policy terminates less often than the expert, and below 0 while it does more."""
        ratio = self.expert[:, -1].mean().item() / max(self.ending_rate, 1e-9)
        return URGE * math.log(ratio) if ratio else -math.inf

    def _standardized(self, transitions: Tensor) -> Tensor:
        scaled = ((transitions[:, :-1] - self._mean) / self._scale).clamp(-CLIP, CLIP)
        return torch.cat([scaled, ENDING_FLAG * transitions[:, -1:]], dim=1)

    def _train(self, fresh: Tensor) -> None:
        """Each rank trains on its own transitions, and then all take the mean of their weights."""
        weights = list(self.discriminator.parameters())
        if len(fresh):
            expert = self._draw(self.expert, BATCH_SIZE)
            earlier = self.old if len(self.old) else fresh
            policy = torch.cat([self._draw(fresh, BATCH_SIZE // 2), self._draw(earlier, BATCH_SIZE // 2)], dim=1)
            for batches in zip(expert, policy, strict=True):
                with torch.enable_grad():
                    loss, means = self.discriminator_loss(*map(self._standardized, batches))
                for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                    weight.grad = gradient  # `backward` would set off DDP's hooks
                clip_grad_norm_(weights, MAX_GRAD_NORM)
                self.optimizer.step()
                self.optimizer.zero_grad()  # or PPO's optimiser would step them too
            names = (f"{self.name}/{name}" for name in ("expert", "policy", "loss"))
            self.row = dict(zip(names, [*means.tolist(), loss.item()], strict=True))
        for weight in weights:
            weight.copy_(stack_ranks(weight).mean(0))

    def _draw(self, transitions: Tensor, size: int) -> Tensor:
        """Return [updates, size, inputs]."""
        chances = 1 + (ENDING_STEPS - 1) * transitions[:, -1].cpu()
        return transitions[torch.multinomial(chances, self.updates * size, replacement=True)].unflatten(0, (-1, size))

    def _keep_some(self, fresh: Tensor) -> None:
        """Keep an equal share of each rollout so far."""
        self.rollouts += 1
        capacity = max(min(OLD_STEPS, OLD_NUMBERS // fresh.shape[1]), 1)
        new = fresh[torch.randperm(len(fresh))[: max(capacity // self.rollouts, 1)]]
        self.old = torch.cat([self.old[torch.randperm(len(self.old))[: capacity - len(new)]], new])
