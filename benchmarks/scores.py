"""Train presets on several seeds with the `fit` command, and score each `last.ckpt` greedily on fresh episodes.

python benchmarks/scores.py                                    # every score in the docs
python benchmarks/scores.py cartpole+overlays/ddp --seeds 1 2  # stacked configs are joined by +
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lit_ppo import load_agent
from lit_ppo.envs.make import EnvMaker

SEEDS = {"cartpole": 5, "cartpole+overlays/ddp": 5, "": 3, "pendulum": 3, "acrobot": 3}
SEEDS |= {"cartpole_memory": 3, "doorkey": 3, "taxi": 3, "lunarlander": 3, "speaker_listener": 3, "spread": 1}
EPISODES = {"speaker_listener": 1000, "spread": 1000}  # their returns vary widely; the others get 100
FIRST_SEED = 1  # the presets were tuned on seeds from 100 up
FIRST_EPISODE_SEED = 2**31  # above every seed that training or evaluation uses


def play(agent: Any, env: Any, seed: int) -> float:
    """An episode's return, summed over the agents of a PettingZoo env."""
    observation, info = env.reset(seed=seed)
    agent.reset()
    total, ended = 0.0, False
    while not ended:
        action = agent.act(observation, info)
        assert "action_mask" not in info or info["action_mask"][action], "an illegal action"
        observation, reward, terminated, truncated, info = env.step(action)
        if isinstance(reward, dict):
            total, ended = total + sum(reward.values()), not env.agents
        else:
            total, ended = total + float(reward), terminated or truncated
    return total


def mean_return(agent: Any, env: Any, episodes: int) -> float:
    return fmean(play(agent, env, FIRST_EPISODE_SEED + episode) for episode in range(episodes))


def score(checkpoint: Path, episodes: int) -> float:
    data = torch.load(checkpoint, weights_only=True)["run"]["config"]["data"]
    env = EnvMaker(data["env"], data["env_kwargs"], data["wrappers"]).make()
    return mean_return(load_agent(checkpoint), getattr(env, "parallel_env", env), episodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="*", default=list(SEEDS))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--episodes", type=int)
    arguments, fit_options = parser.parse_known_args()
    torch.set_num_threads(1)
    for preset in arguments.presets:
        scores = []
        for seed in arguments.seeds or range(FIRST_SEED, FIRST_SEED + SEEDS.get(preset, 3)):
            with tempfile.TemporaryDirectory() as folder:
                options = [f"--config={name}" for name in preset.split("+") if name]
                options += [f"--seed_everything={seed}", f"--run_dir={folder}", "--wandb.mode=disabled", *fit_options]
                subprocess.run(
                    [sys.executable, "-m", "lit_ppo", "fit", *options], check=True, stdout=subprocess.DEVNULL
                )
                episodes = arguments.episodes or EPISODES.get(preset, 100)
                scores.append(score(Path(folder, "checkpoints", "last.ckpt"), episodes))
        print(
            f"{preset or 'no config'}: mean {fmean(scores):.4g}; by seed {', '.join(f'{x:.4g}' for x in scores)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
