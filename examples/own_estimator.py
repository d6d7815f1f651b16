"""Your own advantage estimator: V-trace (Espeholt et al. 2018), redone before each pass.

python -m lit_ppo fit --config own_estimator.yaml
"""

import torch

from lit_ppo import Estimator


class VTrace(Estimator):
    """Corrects the targets for how far the policy has moved since it acted. In the first pass it equals GAE.

        delta_t = r_t + discount_t V_{t+1} - V_t
        rho_t = min(max_rho, ratio_t)        c_t = lambda min(max_c, ratio_t)
        v_t - V_t = rho_t delta_t + discount_t c_t (v_{t+1} - V_{t+1})

    Args:
        max_rho: The cap on the weight of a step's own error. It decides which policy's value is learnt.
        max_c: The cap on the weight with which later errors are passed back. It limits the variance.
    """

    each_pass = True  # so `value` and `log_ratio` come from the weights as they are before each pass

    def __init__(self, max_rho=1.0, max_c=1.0):
        super().__init__()
        self.max_rho, self.max_c = max_rho, max_c

    def forward(self, reward, value, discount, log_ratio):
        """Return the advantage and the target. `value` is [T + 1, B], and all else is [T, B]."""
        ratio = log_ratio.exp()
        rho, c = ratio.clamp(max=self.max_rho), self.gae_lambda * ratio.clamp(max=self.max_c)
        delta = reward + discount * value[1:] - value[:-1]

        correction = torch.zeros_like(value)  # v - V, which is 0 after the last step
        for t in reversed(range(len(reward))):
            correction[t] = rho[t] * delta[t] + discount[t] * c[t] * correction[t + 1]

        # With lambda = 1 this is the paper's r + discount v' - V. It has no rho, since PPO's loss has the ratio.
        advantage = delta + discount * self.gae_lambda * correction[1:]
        return advantage, (value + correction)[:-1]
