"""Random network distillation (Burda et al. 2018): a bonus for observations that never repeat exactly."""

import torch
from torch import Tensor, nn

from lit_ppo import Batch, Output, RewardSignal, RunningMoments, Segment
from lit_ppo.toolkit import accumulate, count, number

CLIP = 5.0  # of a standardised input
MAX_WEIGHTS = 250_000_000  # in the first layer of each network
NUMBERS_AT_ONCE = 2**24  # in a hidden layer, when a rollout is rewarded


class RND(RewardSignal):
    """Rewards a predictor's error on a fixed random network, divided by the standard deviation of that error's return.

    Args:
        weight: The weight of the bonus's advantage, beside that of the env's reward.
        gamma: The bonus's discount.
        hidden_size: The width of both networks.
    """

    value_head = True
    episodic = False  # otherwise an episode's end would lose bonus, and the agent would avoid all risk
    columns = ("next_obs",)

    def __init__(self, weight: float = 0.5, gamma: float = 0.99, hidden_size: int = 64) -> None:
        super().__init__()
        self.weight = number("The rnd signal's weight", weight)
        self.gamma: float = number("The rnd signal's gamma", gamma, high=1)
        self.hidden_size = count("The rnd signal's hidden_size", hidden_size, high=4096)
        self.rollouts = 0

    def setup(self) -> None:
        count("The rnd signal's hidden_size", self.hidden_size, high=MAX_WEIGHTS // self.policy.observation_size)
        self.target = self._network(hidden_layers=1).requires_grad_(False)
        self.predictor = self._network(hidden_layers=2)
        self._start_statistics()

    def drop_unfinished(self) -> None:
        self.return_so_far = torch.zeros(1)

    def reward(self, segment: Segment) -> Tensor:
        active = segment.step.active
        inputs = self._inputs(segment.next_obs)
        if not active.any():
            return torch.zeros_like(segment.reward)
        self.rollouts += 1
        if self.rollouts == 2:  # restart: the first rollout's observations were not yet normalised
            self._start_statistics()
        self.inputs.observe(inputs[active])
        self.mean_and_scale = torch.stack([self.inputs.mean, self.inputs.scale()]).float().to(inputs.device)
        pieces = inputs.flatten(0, 1).split(NUMBERS_AT_ONCE // self.hidden_size)
        error = torch.cat([self._error(piece) for piece in pieces]).view_as(active)
        discount = torch.where(active, self.gamma, 1.0)
        returns = accumulate(error.where(active, 0.0), discount, start=self.return_so_far.to(error.device))
        self.return_so_far = returns[-1].clone()
        self.returns.observe(returns[active])
        return error / self.returns.scale().item()

    def loss(self, batch: Batch, output: Output) -> Tensor:
        return self._error(self._inputs(batch.extras["next_obs"]))

    def _start_statistics(self) -> None:
        self.inputs, self.returns = RunningMoments((self.policy.observation_size,)), RunningMoments()
        self.mean_and_scale = torch.tensor([0.0, 1.0])  # of the inputs, kept on their device
        self.drop_unfinished()

    def _inputs(self, obs: dict[str, Tensor]) -> Tensor:
        return self.policy.flatten_observation(obs).nan_to_num(0.0, 0.0, 0.0)  # a final observation may be invalid

    def _error(self, inputs: Tensor) -> Tensor:
        """Standardise each input, since the fixed network cannot adapt to their scales."""
        mean, scale = self.mean_and_scale.to(inputs.device)
        inputs = ((inputs - mean) / scale).clamp(-CLIP, CLIP)
        return (self.predictor(inputs).float() - self.target(inputs).float()).square().mean(-1)

    def _network(self, hidden_layers: int) -> nn.Module:
        layers: list[nn.Module] = [nn.Linear(self.policy.observation_size, self.hidden_size)]
        for _ in range(hidden_layers):
            layers += [nn.ReLU(), nn.Linear(self.hidden_size, self.hidden_size)]
        return nn.Sequential(*layers)
