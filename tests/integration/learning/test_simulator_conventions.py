"""Each simulator is treated as its own trainer treats it. The stand-ins follow the simulators' source."""

import re
import runpy
import sys
import textwrap
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from lit_ppo import PPO, BadInput, Evaluation, Roller, RolloutDataModule, load_agent
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.simulators.packages import make_maniskill
from tests import toy_envs
from tests import toy_simulators as toys
from tests.helpers import ROOT, TINY, Spy, rows, train

ONE = Box(-1, 1, (1,))


def always(value, envs):
    return lambda step, memory: (torch.full((envs, 1), value), None, None)


class Goal(gym.vector.VectorEnv):
    """ManiSkill's vector env, on a task that pays `near` beside the goal and 1 on it. Success terminates."""

    __module__ = "mani_skill.vector.wrappers.gymnasium"
    single_observation_space = single_action_space = ONE
    ignore_terminations, auto_reset, spec = False, True, None

    def __init__(self, num_envs, near=0.6, succeeds=lambda action, time: action > 0.5):
        self.num_envs, self.near, self.succeeds = num_envs, near, succeeds
        self.time = torch.zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        return self.time.zero_()[:, None].clone(), {}

    def step(self, action):
        self.time += 1
        success = self.succeeds(action[:, 0], self.time)
        terminated, truncated = success & (not self.ignore_terminations), self.time >= 10
        obs, info = torch.zeros_like(action), {"success": success}
        self.time[terminated | truncated] = 0
        if (terminated | truncated).any():
            info = {"final_observation": obs, "final_info": info}
        return obs, torch.where(success, 1.0, self.near), terminated, truncated, info


@pytest.mark.parametrize(("near", "gamma"), [(0.6, 0.8), (0.6, 0.99), (0.9, 0.9)])
def test_maniskill_learns_to_succeed_though_success_ends_a_dense_reward(near, gamma):
    model, sizes = PPO(learning_rate=0.005), {"num_envs": 128, "rollout_steps": 10, "total_steps": 19200}
    train(model, Evaluation(10**6), spy := Spy(), env=Goal, env_kwargs={"near": near}, gamma=gamma, passes=4, **sizes)
    assert (spy.rows[-1]["eval/success"], spy.rows[-1]["eval/return"]) == (1, 10)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.vector.VectorWrapper])
def test_maniskill_plays_to_the_time_limit_and_counts_a_success_that_is_lost_again(wrap):
    def make(num_envs):
        return wrap(Goal(num_envs, succeeds=lambda action, time: (time == 3) & (torch.arange(num_envs) == 0)))

    sizes = {"num_envs": 2, "rollout_steps": 20, "total_steps": 40, "passes": 1}
    train(None, Evaluation(episodes=4), spy := Spy(), env=make, info_keys=["success_at_end"], **sizes)
    for prefix in ("episode", "eval"):
        found = [spy.rows[-1][f"{prefix}/{name}"] for name in ("return", "success", "success_at_end")]
        assert found == pytest.approx([10 * 0.6 + 0.4 / 2, 0.5, 0])


def test_maniskills_single_env_plays_on_after_a_success():
    class CPUGymWrapper(gym.Wrapper):
        ignore_terminations = False

    assert EnvMaker(lambda: CPUGymWrapper(toy_envs.Counter()), {}).wrapped().ignore_terminations


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("cuda:3", "cuda:3")),
        ({"sim_backend": "physx_cuda", "render_backend": "none"}, ("cuda:3", "none")),
        ({"sim_backend": "physx_cpu"}, ("physx_cpu", "cuda:3")),
        ({"sim_backend": "physx_cuda:1"}, ("physx_cuda:1", "cuda:3")),
    ],
)
def test_maniskill_runs_on_the_ranks_own_gpu_even_with_one_env(given, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "mani_skill.envs", SimpleNamespace())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(gym, "make", lambda task, **kwargs: (kwargs["sim_backend"], kwargs["render_backend"]))
    assert make_maniskill("PickCube-v1", 1, **given) == expected


class Groups:
    """A batch that pays its action, and has the given observation groups."""

    is_vector_env, single_action_space = True, Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, groups):
        self.num_envs, self.single_observation_space = num_envs, Dict(dict.fromkeys(groups, ONE))

    def reset(self, seed=None):
        return {name: torch.zeros(self.num_envs, 1) for name in self.single_observation_space}, {}

    def step(self, action):
        return self.reset()[0], action[:, 0], action[:, 0] > 99, action[:, 0] > 99, {}


def install_mjlab(monkeypatch, groups, **runner):
    runner = SimpleNamespace(**{"obs_groups": {"actor": ("actor",)}, "clip_actions": None} | runner)
    registry = SimpleNamespace(
        list_tasks=lambda: ["Task"],
        load_env_cfg=lambda task: SimpleNamespace(scene=SimpleNamespace()),
        load_rl_cfg=lambda task: runner,
    )
    envs = SimpleNamespace(ManagerBasedRlEnv=lambda cfg, device, render_mode: Groups(cfg.scene.num_envs, groups))
    modules = {"mjlab": SimpleNamespace(__spec__=True), "mjlab.tasks.registry": registry, "mjlab.envs": envs}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)


def seen_by_the_actor(env, **data):
    data = RolloutDataModule(env, num_envs=2, **data)
    with closing(data.open_envs()):
        return set(data.spec.observation)


@pytest.mark.parametrize("registered", [("actor", "camera"), ("camera",), ("actor", "critic", "camera"), ("actor",)])
def test_mjlabs_actor_sees_the_groups_that_its_task_registers(registered, monkeypatch):
    install_mjlab(monkeypatch, ["actor", "critic", "camera"], obs_groups={"actor": registered})
    assert seen_by_the_actor("mjlab:Task") == set(registered)
    assert seen_by_the_actor("mjlab:Task", actor_keys=["critic"]) == {"critic"}


@pytest.mark.parametrize(
    ("registered", "given", "paid"), [(None, {}, 5), (2.0, {}, 2), (2.0, {"clip_actions": None}, 5), (100.0, {}, 5)]
)
def test_mjlabs_actions_are_clipped_as_its_runner_does_and_are_not_rescaled(registered, given, paid, monkeypatch):
    install_mjlab(monkeypatch, ["actor"], clip_actions=registered)
    envs = EnvMaker("mjlab:Task", given).vector(2)
    assert envs.single_action_space == Groups.single_action_space
    assert Roller(envs, always(5.0, 2)).roll(1).reward.tolist() == [[paid] * 2]


def single(groups):
    return toy_envs.Drifting(Dict(dict.fromkeys(groups, ONE)), ONE)


KINDS = {
    "simulator": lambda groups: partial(Groups, groups=groups),
    "vector env": lambda groups: lambda: gym.vector.SyncVectorEnv([partial(single, groups)] * 2),
    "single env": lambda groups: partial(single, groups),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("groups", "seen"),
    [
        (["policy", "critic"], {"policy"}),
        (["state", "camera", "privileged_state"], {"state", "camera"}),
        (["actor", "critic", "teacher"], {"actor"}),
        (["position", "goal"], {"position", "goal"}),
    ],
)
def test_the_actor_sees_the_same_groups_in_every_kind_of_env(kind, groups, seen):
    assert seen_by_the_actor(KINDS[kind](groups)) == seen


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_that_may_or_may_not_be_for_the_actor_is_refused_with_both_answers(kind):
    env = KINDS[kind](["policy", "critic", "camera"])
    with pytest.raises(BadInput, match=r"data\.actor_keys to \[policy, camera\] if .* \[policy\] if"):
        seen_by_the_actor(env)
    assert seen_by_the_actor(env, actor_keys=["policy", "camera"]) == {"policy", "camera"}
    assert seen_by_the_actor(env, critic_keys=["critic"]) == {"policy", "camera"}


def test_the_manuals_isaac_lab_script_takes_the_tasks_conventions_and_keeps_the_exit_code(monkeypatch):
    exit_codes, task = [], SimpleNamespace(scene=SimpleNamespace(), sim=SimpleNamespace(), is_finite_horizon=False)
    runner = SimpleNamespace(obs_groups={"actor": ["policy", "critic"]}, clip_actions=None)

    @contextmanager
    def launch_simulation(cfg, arguments):
        try:
            yield
        except SystemExit as stop:
            exit_codes.append(stop.code)

    class Wrapped(toys.RslRl):
        __module__ = "isaaclab_rl.rsl_rl"

        def __init__(self, cfg, clip_actions):
            assert cfg.compute_final_obs and cfg.sim.device == "cuda:1"
            super().__init__(cfg.scene.num_envs)

    modules = {
        "isaaclab.app": SimpleNamespace(launch_simulation=launch_simulation),
        "isaaclab_rl.rsl_rl": SimpleNamespace(RslRlVecEnvWrapper=Wrapped),
        "isaaclab_tasks.utils": SimpleNamespace(resolve_task_config=lambda *_, overrides: (task, runner)),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(gym, "make", lambda name, cfg: cfg)
    script = re.search(r"### Isaac Lab\n.*?\n\n((?:    [^\n]*\n|\n)+)", (ROOT / "docs/simulators.md").read_text(), re.S)
    Path("isaac.py").write_text(textwrap.dedent(script[1]))
    for options in ("--run_dir run", "--data.gamma 2"):
        monkeypatch.setattr(sys, "argv", f"isaac.py fit {TINY} --data.env __main__.make {options}".split())
        monkeypatch.setenv("SLURM_LOCALID", "1")
        runpy.run_path("isaac.py", run_name="__main__")
    assert exit_codes == [0, 2] and rows("run")[-1]["env_steps"] == 320
    assert load_agent("run/checkpoints/last.ckpt").policy.actor_inputs.keys() == {"policy", "critic"}


def first_deals(env, seed, episodes=3):
    deals = []
    for episode in range(episodes):
        env.reset(seed=None if episode else seed)
        for _ in range(6):  # some games draw only as they are played
            if not env.terminations[agent := env.agent_selection]:
                env.step(env.infos[agent]["action_mask"].argmax())
        deals.append(str(env.game_state))
    return tuple(deals)


@pytest.mark.parametrize(
    "game", ["negotiation", "negotiation(rng_seed=3)", "misere(game=negotiation())", "bridge_uncontested_bidding"]
)
def test_a_game_that_draws_its_own_chance_follows_the_seed(game):
    make = RolloutDataModule(f"openspiel:{game}").make_env
    deals = [first_deals(make(), seed) for seed in range(4)]
    assert len({deal for episodes in deals for deal in episodes}) == 12
    first_deals(used := make(), 9)
    assert first_deals(used, 2) == deals[2]
