"""Train Stable-Baselines3 with the RL Zoo's tuned settings, and score it as `results.py` scores the presets."""

import json
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from parts.table import interval, main, number, seeds_text, steps_text
from parts.training import Bench, mean_return
from results import EPISODES, PRESETS
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from lit_ppo.support.seeding import test_seeds


class Task(NamedTuple):
    env: str
    steps: int
    envs: int
    normalize: bool
    settings: dict


def to_zero(start: float) -> LinearSchedule:
    return LinearSchedule(start, 0.0, 1.0)


# The values are from hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo, at commit 00128b5.
CARTPOLE = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
CARTPOLE |= {"learning_rate": to_zero(1e-3), "clip_range": to_zero(0.2)}
PENDULUM = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
ACROBOT = {"n_steps": 256, "n_epochs": 4, "gamma": 0.99, "gae_lambda": 0.94}
LANDER = {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
HOPPER = {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99, "max_grad_norm": 0.7}
HOPPER |= {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519, "vf_coef": 0.835671}
HOPPER["policy_kwargs"] = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": [256, 256],
}
TASKS = {
    "cartpole": Task("CartPole-v1", 100_000, 8, False, CARTPOLE),
    "pendulum": Task("Pendulum-v1", 100_000, 4, False, PENDULUM),
    "acrobot": Task("Acrobot-v1", 1_000_000, 16, True, ACROBOT),
    "lunarlander": Task("LunarLander-v3", 1_000_000, 16, False, LANDER),
    "hopper": Task("Hopper-v5", 1_000_000, 1, True, HOPPER),
}


def train(task: Task, seed: int) -> PPO:
    envs = make_vec_env(task.env, task.envs, seed)
    if task.normalize:
        envs = VecNormalize(envs, gamma=task.settings["gamma"])
    return PPO("MlpPolicy", envs, seed=seed, device="cpu", **task.settings).learn(task.steps)


def greedy_score(model: PPO, task: Task, seed: int) -> float:
    """Return the mean over the episodes that `lit_ppo test --seed` plays."""

    def act(observation: np.ndarray) -> np.ndarray:
        seen = model.env.normalize_obs(observation) if task.normalize else observation
        return model.predict(seen, deterministic=True)[0]

    return mean_return(gym.make(task.env), act, list(test_seeds(seed, EPISODES)))


def result(name: str, seed: int, folder: Path) -> dict:
    kept = folder / f"{seed}.json"
    if not kept.exists():
        torch.set_num_threads(1)
        model = train(TASKS[name], seed)
        kept.write_text(json.dumps({"steps": model.num_timesteps, "score": greedy_score(model, TASKS[name], seed)}))
    return json.loads(kept.read_text())


def measure(name: str, bench: Bench) -> list[str]:
    bench.folder.mkdir(parents=True, exist_ok=True)
    seeds = PRESETS[name].seeds[: bench.most_seeds]
    with Pool(bench.jobs) as pool:
        results = pool.starmap(result, [(name, seed, bench.folder) for seed in seeds], chunksize=1)
    scores = [own["score"] for own in results]
    return [steps_text(results[0]["steps"]), seeds_text(seeds), interval(scores), number(min(scores))]


if __name__ == "__main__":
    main(__file__, ["Task", "Steps", "Seeds", "Score", "Worst seed"], TASKS, measure)
