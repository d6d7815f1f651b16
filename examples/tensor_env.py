"""Gymnasium's CartPole-v1 and Pendulum-v1 as `TensorEnv`s, which are compiled together with the policy.

python -m lit_ppo fit --config cartpole --data.env tensor_env.CartPole --model.compile true
"""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from lit_ppo import TensorEnv


class CartPole(TensorEnv):
    """The state is the cart's position and speed, and the pole's angle and angular speed (Barto et al. 1983)."""

    high = np.float32([4.8, np.inf, math.radians(24), np.inf])
    observation_space, action_space = Box(-high, high), Discrete(2)
    max_episode_steps = 500

    def reset(self, count, generator):
        return 0.1 * torch.rand(count, 4, generator=generator) - 0.05

    def step(self, state, action, noise):
        gravity, mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
        _, speed, angle, spin = state.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        push = (20.0 * action - 10.0 + pole_mass * half_length * spin**2 * sin) / mass
        turning = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        acceleration = push - pole_mass * half_length * turning * cos / mass
        state = state + dt * torch.stack([speed, acceleration, spin, turning], dim=1)
        has_fallen = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))
        return state, torch.ones_like(speed), has_fallen


class Pendulum(TensorEnv):
    """The state is the angle from upright, and the angular speed."""

    high = np.float32([1, 1, 8])
    observation_space, action_space = Box(-high, high), Box(-2, 2, (1,))
    max_episode_steps = 200

    def reset(self, count, generator):
        angle, spin = 2 * torch.rand(2, count, generator=generator) - 1
        return math.pi * angle, spin

    def step(self, state, action, noise):
        (angle, spin), torque, dt = state, action[:, 0].clamp(-2, 2), 0.05
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + dt * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        return (angle + dt * spin, spin), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state):
        angle, spin = state
        return torch.stack([angle.cos(), angle.sin(), spin], dim=1)
