"""What `defaults.py` measures against: random play, and Stable-Baselines3's defaults on the same envs."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import yaml

from lit_ppo import RolloutDataModule
from parts.training import mean_return

EPISODES = 20
SCORING_SEED = 1_000_000
RESET_SEEDS = [SCORING_SEED] + [None] * (EPISODES - 1)  # a pool takes only the first seed


class OneEnv(gym.Env):
    """One of EnvPool's envs as a plain one, with flat observations."""

    def __init__(self, task: str) -> None:
        self.pool = RolloutDataModule(task).make_env()
        size = gym.spaces.flatdim(self.pool.single_observation_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = self.pool.single_action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        return self._flat(self.pool.reset(seed=seed)[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self.pool.step(np.asarray(action)[None])
        return self._flat(obs), float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}

    def _flat(self, obs: np.ndarray | dict) -> np.ndarray:
        parts = obs.values() if isinstance(obs, dict) else [obs]
        return np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)


def random_return(task: str) -> float:
    env = OneEnv(task)
    env.action_space.seed(SCORING_SEED)
    return mean_return(env, lambda _: env.action_space.sample(), RESET_SEEDS)


def train_sb3(task: str, steps: int, run: Path) -> None:
    """Write as much of a run folder as `report` reads, unless it is there. Its name is the seed."""
    import torch
    from stable_baselines3 import PPO

    if (run / "metrics.csv").exists():
        return
    torch.set_num_threads(1)
    seed, start = int(run.name), time.perf_counter()
    model = PPO("MlpPolicy", OneEnv(task), seed=seed, device="cpu").learn(steps)
    score = mean_return(OneEnv(task), lambda obs: model.predict(obs, deterministic=True)[0], RESET_SEEDS)
    seconds = time.perf_counter() - start

    run.mkdir(parents=True, exist_ok=True)
    config = {"seed_everything": seed, "data": {"env": task, "total_steps": steps}}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "metrics.csv").write_text(f"env_steps,eval/return,time/seconds\n{model.num_timesteps},{score},{seconds}\n")
