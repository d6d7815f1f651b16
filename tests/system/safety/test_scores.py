"""A policy is scored and deployed as it was meant to be, with all that it needs."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pettingzoo
import pytest
import torch
import yaml
from gymnasium.spaces import Discrete

from lit_ppo import PPO, BadInput, RolloutDataModule, load_agent
from tests import toy_envs
from tests.helpers import TINY, checkpoint, cli, fit, make_trainer, refusal, rows, train

HERE = "tests.system.safety.test_scores"
SHORT = f"{TINY} --data.total_steps 64 --evaluation.max_steps null --run_dir run"
LIMITED = "--data.wrappers lit_ppo.envs.wrappers.PayForPosition --model.lagrangian {}"
LAST = "run/checkpoints/last.ckpt"


def score_of_test(capsys, options=""):
    capsys.readouterr()
    cli(f"test --ckpt_path {LAST} --episodes 2 {options}")
    return float(re.search(r"return +mean (\S+)", capsys.readouterr().out)[1])


class Pennies(pettingzoo.ParallelEnv):
    """The first agent wins if the two choose alike. With `shared`, both do."""

    def __init__(self, agents=("even", "odd"), shared=False, length=1):
        self.possible_agents, self.sign, self.length = list(agents), 1 if shared else -1, length

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.each(0), self.each({})

    def step(self, actions):
        won, self.t = 1.0 if len({*actions.values()}) == 1 else -0.5, self.t + 1
        self.agents = self.agents if self.t < self.length else []
        rewards = dict(zip(self.possible_agents, (won, self.sign * won), strict=True))
        return self.each(0), rewards, self.each(not self.agents), self.each(False), self.each({})


@pytest.mark.parametrize(
    ("options", "is_greedy"),
    [
        ("", True),
        ("--evaluation.deterministic false", False),
        (LIMITED, False),
        (f"{LIMITED} --evaluation.episodes 0", False),
        (f"{LIMITED} --evaluation.deterministic true", True),
        ("--data.env openspiel:kuhn_poker", False),
        ("--data.env openspiel:tic_tac_toe", True),
        ("--data.env pettingzoo.classic.tictactoe.tictactoe.raw_env --model.network.image_layout flat", True),
        ("--data.env tests.toy_games.Higher", False),
        (f"--data.env {HERE}.Pennies --data.env_kwargs.agents [player_0,player_1]", False),
        (f"--data.env {HERE}.Pennies --data.env_kwargs.shared true", True),
    ],
)
def test_a_policy_samples_by_default_where_only_that_is_right(options, is_greedy, capsys):
    fit(f"{SHORT} {options}")
    cli(f"test --ckpt_path {LAST} --episodes 2")
    assert f"2 {'greedy' if is_greedy else 'sampled'} episodes" in capsys.readouterr().out


def test_every_way_to_deploy_it_draws_from_the_policys_distribution():
    trainer = train(model := PPO(lagrangian={}), env="FrozenLake-v1", rollout_steps=8, trainer={"max_epochs": 1})
    logits = model.policy.heads["action"].output
    logits.weight.data.zero_()
    logits.bias.data = torch.tensor([0.6, 0.2, 0.1, 0.1]).log()
    trainer.save_checkpoint("a.ckpt")
    cli("export --ckpt_path a.ckpt --format hub --episodes 1 --output hub")
    cli("export --ckpt_path a.ckpt")
    drawn = [[agent.act(0) for _ in range(2000)] for agent in (model.agent(), load_agent("a.ckpt"), load_agent("hub"))]
    drawn += onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": np.zeros(20_000, np.int64)})
    assert [np.mean(np.array(own) == 0) for own in drawn] == pytest.approx([0.6] * 4, abs=0.06)
    cli("export --ckpt_path a.ckpt --deterministic true")
    assert not onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": np.zeros(100, np.int64)})[0].any()


@pytest.mark.parametrize(("head", "log_std"), [("gaussian", -1), ("squashed", -1), ("gsde", -1), ("bins", 0)])
def test_a_sampled_graph_with_memory_spreads_as_the_agent_does(head, log_std):
    network = f"--model.network.head {head} --config overlays/gru --model.network.log_std_init {log_std}"
    fit(f"{SHORT} --data.env Pendulum-v1 {network} --evaluation.deterministic false --evaluation.episodes 0")
    cli(f"export --ckpt_path {LAST}")
    agent, session, obs = load_agent(LAST), onnxruntime.InferenceSession("policy.onnx"), np.float32([1, 0, 1])
    memory = np.zeros((1000, *session.get_inputs()[1].shape[1:]), np.float32)
    exported = session.run(["action"], {"obs": np.tile(obs, (1000, 1)), "memory": memory})[0]
    assert exported.std() == pytest.approx(np.std([agent.reset() or agent.act(obs) for _ in range(1000)]), rel=0.15)


def test_sampling_that_cannot_be_exported_is_refused(capsys):
    fit(f"{SHORT} --data.env Pendulum-v1 --model.network.head beta {LIMITED} --evaluation.episodes 0")
    assert "--deterministic true" in refusal(capsys, f"--ckpt_path {LAST}", "export")


def test_the_horizon_is_the_runs_in_test_and_in_a_plain_trainer(capsys):
    fit(f"{SHORT} --data.env tests.toy_envs.Constant --data.env_kwargs.length 50 --evaluation.max_steps 7")
    assert (rows("run")[-1]["eval/return"], rows("run")[-1]["eval/cut"]) == (7, 1)
    assert (score_of_test(capsys), score_of_test(capsys, "--max_steps 9")) == (7, 9)
    data = RolloutDataModule(toy_envs.Constant, {"length": 50})
    assert make_trainer().test(PPO.load_from_checkpoint(LAST), datamodule=data)[0]["test/return"] == 7
    make_trainer(max_epochs=3).fit(model := PPO(network={"hidden_sizes": [8]}), datamodule=data, ckpt_path=LAST)
    assert model.agent().policy.rules.max_steps == 7


def test_an_evaluation_before_any_episode_has_ended_is_not_cut_short():
    fit(f"{SHORT} --data.env tests.toy_envs.Constant --data.env_kwargs.length 1500 --evaluation.episodes 1")
    assert [row["eval/return"] for row in rows("run")] == [1500, 1500]


def test_episodes_that_all_outlast_the_default_horizon_are_refused_and_nothing_is_lost(capsys):
    long = f"{SHORT} --data.env tests.toy_envs.Constant --data.env_kwargs.length 10001 --evaluation.episodes 1"
    long += " --data.num_envs 1 --data.rollout_steps 10001 --data.total_steps 20002"
    fit(long, code=2)
    assert "Set evaluation.max_steps" in capsys.readouterr().err
    assert "Give --max_steps" in refusal(capsys, f"--ckpt_path {LAST} --episodes 1", "test")
    fit(f"{long} --evaluation.max_steps 20000")
    assert [row.get("eval/return") for row in rows("run")] == [None, 10001]


class Shrinks(gym.RewardWrapper):
    steps = 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

    def reward(self, reward):
        self.steps += 1
        return reward / self.steps


class ScaleReward(gym.Wrapper):
    steps, state_dict, load_state_dict = 1, Shrinks.state_dict, Shrinks.load_state_dict

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, Shrinks.reward(self, reward), *rest


class Negates(Shrinks):
    def reward(self, reward):
        return -reward


def as_in_cleanrl():
    env = gym.wrappers.NormalizeReward(toy_envs.Constant(pays=20.0))
    return gym.wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def vector_normalised(num_envs):
    return gym.wrappers.vector.NormalizeReward(
        gym.vector.SyncVectorEnv([lambda: toy_envs.Constant(pays=20.0)] * num_envs)
    )


@pytest.mark.parametrize(
    "options",
    [
        f"--data.env {HERE}.as_in_cleanrl",
        f"--data.env {HERE}.vector_normalised",
        f"--data.env tests.toy_envs.Constant --data.env_kwargs.pays 20 --data.wrappers+ {HERE}.Shrinks",
        f"--data.env tests.toy_envs.Constant --data.env_kwargs.pays 20 --data.wrappers+ {HERE}.ScaleReward",
        f"--data.env tests.toy_envs.Constant --data.env_kwargs.pays -20 --data.wrappers+ {HERE}.Negates",
        "--data.env tests.toy_envs.Constant --data.env_kwargs.pays 20 --data.vectorization async "
        "--data.wrappers [{class_path:\\ gymnasium.wrappers.ClipReward,max_reward:\\ 1}]",
    ],
)
def test_a_score_is_in_the_envs_raw_units(options, capsys):
    fit(f"{SHORT} {options} --evaluation.every_steps 1")
    assert {row["eval/return"] for row in rows("run")} == {100} and score_of_test(capsys) == 100


def test_rivals_have_no_best_checkpoint_and_no_search_until_a_team_is_named(capsys):
    rivals = f"{TINY} --data.env {HERE}.Pennies"
    fit(f"{rivals} --run_dir run")
    assert "evaluation.team to one of even, odd" in capsys.readouterr().out
    assert not Path("run/checkpoints/best.ckpt").exists()
    assert "evaluation.team" in refusal(capsys, f"{rivals} --output out", "tune")
    assert "one of even, odd" in refusal(capsys, f"{rivals} --evaluation.team prey")
    fit("--ckpt_path run/checkpoints/last.ckpt --data.total_steps 352")
    assert not Path("run/checkpoints/best.ckpt").exists()
    fit(f"{rivals} --run_dir named --evaluation.team odd")
    assert all(row["eval/return"] == row["eval/return/odd"] for row in rows("named"))
    assert checkpoint("named", "best")["policy"]["rules"]["team"] == "odd"
    fit(f"{rivals} --run_dir friends --data.env_kwargs.shared true")
    assert Path("friends/checkpoints/best.ckpt").exists()


def test_a_teams_score_counts_an_episode_that_is_cut(capsys):
    rules = "--evaluation.team odd --evaluation.max_steps 4 --evaluation.deterministic true"
    fit(f"{SHORT} --data.env {HERE}.Pennies --data.env_kwargs.length 9 {rules}")
    are_alike = len({*load_agent(LAST).act({"even": 0, "odd": 0}).values()}) == 1
    assert score_of_test(capsys) == rows("run")[-1]["eval/return"] == (-4 if are_alike else 2)


def test_a_games_finalists_play_each_other():
    Path("space.yaml").write_text("model.learning_rate: [0.0, 0.02]")
    game = f"{TINY} --data.env tests.toy_games.Higher --data.total_steps 640 --space space.yaml"
    cli(f"tune {game} --trials 4 --finalists 2 --fresh_seeds 1 --output out")
    best = Path("out/best.yaml").read_text()
    assert yaml.safe_load(best)["model"]["learning_rate"] == 0.02 and "a margin of +" in best


class SometimesMasked(toy_envs.Counter):
    def info(self):
        return {"action_mask": np.array([True, False])} if self.t == 1 else {}


def test_an_agent_takes_its_mask_from_the_env_and_goes_without_only_where_training_did():
    train(env=toy_envs.Picky, env_kwargs={"source": "method"}, total_steps=1, passes=1).save_checkpoint("a.ckpt")
    agent = load_agent("a.ckpt", env=(env := toy_envs.Picky("method", length=50)))
    observation, info = env.reset(seed=0)
    for _ in range(50):  # the env raises on an illegal action
        observation, _, _, _, info = env.step(agent.act(observation, info, deterministic=False))
    train(env=SometimesMasked, total_steps=1, passes=1).save_checkpoint("b.ckpt")
    assert load_agent("b.ckpt").act([0], {}) in (0, 1)
    with pytest.raises(BadInput, match="masks"):
        load_agent("b.ckpt").act([0])


def test_a_player_refuses_to_move_without_its_mask():
    fit(f"{SHORT} --data.env openspiel:tic_tac_toe")
    with pytest.raises(BadInput, match="masks"):
        load_agent(LAST).act({"player_0": np.zeros((3, 3, 3))}, {"player_0": {}})


class Counts(gym.Wrapper):
    state_dict, load_state_dict = Shrinks.state_dict, Shrinks.load_state_dict

    def __init__(self, env, changes=None):
        super().__init__(env)
        self.changes, self.steps = changes, 0

    def step(self, action):
        self.steps += 1
        obs, *rest = self.env.step(1 - action if self.changes == "actions" else action)
        if self.changes == "observations":
            obs += 1 / self.steps
        if self.changes == "late" and self.steps > 40:
            obs = obs / 2
        return obs, *rest


@pytest.mark.parametrize("changes", ["observations", "actions", "late", "nothing"])
def test_a_policy_is_not_deployed_without_a_wrapper_whose_state_it_needs(changes, capsys):
    fit(f"{SHORT} --data.total_steps 128 --data.wrappers '[{{class_path: {HERE}.Counts, changes: {changes}}}]'")
    if changes == "nothing":
        assert load_agent(LAST).act(np.zeros(4)) in (0, 1)
        return
    for env in (None, gym.make("CartPole-v1")):
        with pytest.raises(BadInput, match="wrapper Counts"):
            load_agent(LAST, env=env)
    assert "wrapper Counts" in refusal(capsys, f"--ckpt_path {LAST} --data.wrappers []", "test")
    assert "wrapper Counts" in refusal(capsys, f"--ckpt_path {LAST}", "export")


class Tells(toy_envs.Counter):
    """Every other episode tells of 2 at each of its three steps."""

    def info(self):
        return dict.fromkeys(("as_sum", "as_total", "cost"), 2.0) if self.episode % 2 else {}


def test_a_sum_is_over_the_episodes_that_gave_it_and_a_cost_over_all():
    keys = "--data.info_keys '{as_sum: sum, as_total: total, cost: sum}'"
    fit(f"{SHORT} --data.env {HERE}.Tells --data.rollout_steps 12 --data.total_steps 24 {keys}")
    assert [rows("run")[0][f"episode/{key}"] for key in ("as_sum", "as_total", "cost")] == [6, 3, 3]
