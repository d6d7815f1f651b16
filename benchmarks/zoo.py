"""Train Stable-Baselines3's PPO with the RL Zoo's tuned settings, and score it on the seeds and episodes that
`results.py` uses for our presets. Finished runs are kept, so it can be stopped and started again.

python benchmarks/zoo.py                     # all tasks, and rewrite their rows in docs/
python benchmarks/zoo.py cartpole pendulum   # only these
"""

import json
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from common import mean_return, parser_of
from results import PRESETS
from scores import COLUMNS, EPISODES, cells, markdown, replace_table, update_csv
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


def run(name: str, seed: int, folder: Path) -> dict:
    kept = folder / f"{name}-{seed}.json"
    if not kept.exists():
        torch.set_num_threads(1)
        model = train(TASKS[name], seed)
        score = float(f"{greedy_score(model, TASKS[name], seed):.5g}")
        kept.write_text(json.dumps({"preset": name, "seed": seed, "steps": model.num_timesteps, "score": score}))
    print(kept.read_text(), flush=True)
    return json.loads(kept.read_text())


def main() -> None:
    arguments = parser_of(__doc__, "runs/zoo", TASKS).parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    jobs = [(name, seed, arguments.folder) for name in arguments.names for seed in PRESETS[name].seeds]
    with Pool(arguments.jobs) as pool:
        rows = update_csv("zoo.csv", pool.starmap(run, jobs, chunksize=1), list(TASKS))
    table = markdown(["Task", *COLUMNS], [[f"`{name}`", *cells(own)] for name, own in rows.items()])
    replace_table("zoo.py", table)
    print(table)


if __name__ == "__main__":
    main()
