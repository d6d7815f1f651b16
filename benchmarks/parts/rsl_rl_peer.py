"""The installed rsl_rl, set up like `overlays/robot`, and the envs that it is compared on."""

import sys
from pathlib import Path

import numpy as np
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from own_simulator import Joints


class JointsForRslRl(Joints):
    def get_observations(self) -> TensorDict:
        return TensorDict(super().get_observations(), [self.num_envs])


class PoolForRslRl:
    """An EnvPool task as a VecEnv. It goes through our adapter, so that both libraries step the same env."""

    def __init__(self, task: str, num_envs: int, seed: int, **kwargs) -> None:
        from lit_ppo.envs.simulators.packages import EnvPoolEnvs

        self.envs = envs = EnvPoolEnvs(task, num_envs=num_envs, **kwargs)
        self.num_envs, self.num_actions = num_envs, envs.single_action_space.shape[0]
        self.max_episode_length, self.device, self.cfg = envs.max_episode_steps, "cpu", {}
        self.obs, _ = envs.reset(seed=seed)

    @property
    def episode_length_buf(self) -> torch.Tensor:
        return torch.from_numpy(self.envs.episode_length_buf)

    @episode_length_buf.setter
    def episode_length_buf(self, value: torch.Tensor) -> None:
        self.envs.episode_length_buf[:] = value.numpy()

    def get_observations(self) -> TensorDict:
        groups = {"policy": self.obs["state"], "critic": self.obs["privileged_state"]}
        return TensorDict({name: torch.tensor(part).float() for name, part in groups.items()}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple:
        self.obs, reward, terminated, truncated, info = self.envs.step(actions.clamp(-1, 1).double().numpy())
        if (dones := terminated | truncated).any():
            self.obs, _ = self.envs.reset(options={"reset_mask": dones})
        log = {key: float(np.mean(values)) for key, values in info["log"].items()}
        extras = {"time_outs": torch.tensor(truncated & ~terminated), "log": log}
        return self.get_observations(), torch.tensor(reward), torch.tensor(dones), extras


def make_runner(env, folder: Path, device: str = "cpu", std: float = 1.0, **algorithm) -> OnPolicyRunner:
    """Its algorithm's defaults are the recipe. Its critic is given the actor's group too, as ours is."""
    network = {"class_name": "MLPModel", "hidden_dims": [128, 128, 128], "activation": "elu", "obs_normalization": True}
    config = {
        "num_steps_per_env": 24,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": list(env.get_observations().keys())},
        "algorithm": {"class_name": "PPO", **algorithm},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": std}},
        "critic": dict(network),
    }
    return OnPolicyRunner(env, config, str(folder), device)
