import torch
from gymnasium.spaces import Box, Dict, Discrete

from lit_ppo import TensorEnv


class Stairs(TensorEnv):
    """Climbs by one or two stairs, but never past the top, which ends the episode. It has one of everything: a state
    that is a tree, Dict spaces, a buffer, a mask, infos, an option, and noise if `wind` is set."""

    observation_space = Dict({"stair": Discrete(7), "place": Box(-9, 9, (2,))})
    action_space = Dict({"climb": Discrete(3), "lean": Box(-1, 1, (2,))})
    max_episode_steps = 5

    def __init__(self, wind=0.0):
        super().__init__()
        self.wind = wind
        self.register_buffer("goal", torch.tensor([0.5, -0.5]))

    def reset(self, count, generator, lowest=0):
        draws = torch.rand(count, 3, generator=generator)
        return {"stair": lowest + (2 * draws[:, 0]).long(), "place": draws[:, 1:]}

    def noise(self, count, generator):
        return self.wind * torch.randn(count, 2, generator=generator) if self.wind else None

    def step(self, state, action, noise):
        stair, place = state["stair"] + action["climb"], state["place"] + action["lean"]
        place = place if noise is None else place + noise
        info = {"cost": action["climb"] == 2, "is_success": stair == 6, "height": stair}
        return {"place": place, "stair": stair}, -(place - self.goal).abs().sum(1), stair == 6, info

    def action_masks(self, state):
        return state["stair"][:, None] + torch.arange(3, device=self.goal.device) <= 6
