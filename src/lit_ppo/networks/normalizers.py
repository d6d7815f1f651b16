"""Running statistics that are part of the policy, and so are saved and deployed with its weights."""

import numpy as np
import torch
from torch import Tensor, nn

from lit_ppo.support.moments import QUIETER, RunningMoments, as_floats

CLIP = 10.0  # normalised observations and rewards stay within this of 0
# The deviation of returns, in typical rewards:
FIRST_STD = 10.0  # is taken as this for clipping, until some have been seen
LEAST_STD = 0.1  # and after that as at least this, so that a first success is not clipped
FLOOR = 0.001  # is at least this when it is divided by


class Normalizer(nn.Module):
    """Computes (x - mean) / std. It is the identity until the first `refresh`.

    `statistics.observe` only gathers statistics. They take effect at `refresh`, so that they can stay frozen between
    acting and updating.
    """

    def __init__(self, statistics: RunningMoments, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.statistics = statistics
        self.mean: Tensor = nn.Buffer(torch.zeros(statistics.mean.shape, dtype=dtype))
        self.std: Tensor = nn.Buffer(torch.ones(statistics.mean.shape, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def inverse(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def refresh(self) -> None:
        if self.statistics.moments.count.numpy().any():
            self.mean.copy_(self.statistics.mean.to(self.mean.dtype))
            self.std.copy_(self.statistics.scale(self.std.dtype).to(self.std.dtype))

    def get_extra_state(self) -> Tensor:
        return self.statistics.state_dict()

    def set_extra_state(self, state: Tensor) -> None:
        self.statistics.load_state_dict(state)


class ReturnNormalizer(Normalizer):
    """A normaliser of returns, which takes its unit from the rewards.

    Returns are bootstrapped from the critic, so they alone cannot tell rewards of 1e-9 from the critic's noise.
    """

    def __init__(self, decay: float = 1.0) -> None:
        super().__init__(RunningMoments(decay=decay, across_ranks=True))
        self.rewards = RunningMoments(across_ranks=True)  # of the rewards that are not 0, each with both signs
        self.is_frozen = False  # then it keeps the statistics that it has, or else those of its first rollout

    @property
    def typical_reward(self) -> float:
        """The root mean square of the rewards that are not 0, or 1 if there has been none."""
        return self.rewards.std.item() or 1.0

    @property
    def _is_settled(self) -> bool:
        return self.is_frozen and bool(self.statistics.moments.count)

    def observe_rewards(self, rewards: Tensor) -> None:
        """Add [N] rewards. The first that are not 0 set the unit, and so does a fall to a far smaller scale."""
        if self.statistics.fixed_floor or self._is_settled:
            return
        before = self.typical_reward
        had_none = not self.rewards.std.item()
        on_host = as_floats(rewards).numpy(force=True)  # first, since indexing on a GPU would be one more wait
        paid = on_host[on_host != 0]
        self.rewards.observe(torch.from_numpy(np.concatenate([paid, -paid])))
        factor = self.typical_reward / before
        if had_none or factor < 2 / QUIETER:
            self.statistics.rescale(factor)
            self.mean.mul_(factor)
            self.std.mul_(factor)

    def observe(self, returns: Tensor) -> None:
        if self._is_settled:
            return
        least_std = LEAST_STD if self.statistics.moments.count else FIRST_STD
        self.statistics.observe(returns, least_std * self.typical_reward)

    def refresh(self) -> None:
        floor = self.statistics.fixed_floor or FLOOR * self.typical_reward
        count, mean, std = self.statistics.moments.table.tolist()
        if count:
            self.mean.fill_(mean)
            self.std.fill_(max(std, floor))

    def get_extra_state(self) -> Tensor:
        return torch.stack([self.statistics.state_dict(), self.rewards.state_dict()])

    def set_extra_state(self, state: Tensor) -> None:
        self.statistics.load_state_dict(state[0])
        self.rewards.load_state_dict(state[1])
