"""A `PPO` subclass with another objective. The file takes the same commands and options as `python -m lit_ppo`:

python own_objective.py fit --config cartpole --model.kl_coef 3
"""

import sys

from lit_ppo import PPO
from lit_ppo.cli import main


class PenalizedPPO(PPO):
    """A KL penalty in place of the clip (Schulman et al. 2017, section 4, with a fixed coefficient).

    Args:
        kl_coef: The weight of the penalty.
    """

    def __init__(self, kl_coef: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.kl_coef = kl_coef

    def surrogate(self, batch, log_prob, proximal):
        """The policy's loss at each step, [L, M]. Memory, masks, agents and ranks need no thought here."""
        ratio = (log_prob - batch.log_prob).exp()
        kl = (log_prob - proximal).expm1() - (log_prob - proximal)
        return -ratio * batch.advantage + self.kl_coef * kl


if __name__ == "__main__":
    sys.exit(main(model_class=PenalizedPPO))
