from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from minari.data_collector import EpisodeBuffer

from lit_ppo import PPO, Evaluation
from lit_ppo.features.imitation.gail import GAIL
from tests.compiled import fit_without_cpp, needs_a_compiler
from tests.forks import on_ranks
from tests.helpers import TINY, assert_same_run, checkpoint, cli, fit, refusal, rows, train


class Corridor(gym.Env):
    """Action 1 goes right, towards the exit, and action 0 goes left. Each step costs 1."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.place = max(self.place + 2 * int(action) - 1, -4)
        self.steps += 1
        return np.array([self.place / 4], "f4"), -1.0, self.place == 4, self.steps == 16, {}


def record(act, action_space=Corridor.action_space):
    """Write five episodes of the corridor, with no rewards, and return their folder."""
    episodes = []
    for _ in range(5):
        env = Corridor()
        observations, steps = [env.reset()[0]], []
        while not (steps and any(steps[-1][1:])):
            observation, _, terminated, truncated, _ = env.step(action := act(env))
            observations.append(observation)
            steps.append((action, terminated, truncated))
        actions, terminations, truncations = map(np.array, zip(*steps, strict=True))
        columns = {"actions": actions, "terminations": terminations, "truncations": truncations}
        episodes.append(EpisodeBuffer(observations=np.array(observations), rewards=0.0 * actions, **columns))
    spaces = {"observation_space": Corridor.observation_space, "action_space": action_space}
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning):
        patch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
        minari.create_dataset_from_buffers("expert-v0", episodes, **spaces)
    return "expert-v0"


def options(folder, more=""):
    signal = f"--model.signals '{{gail: {{init_args: {{demonstrations: {folder}{more}}}}}}}'"
    return f"{TINY} --data.env {__name__}.Corridor --data.reward_weight 0 {signal}"


def test_the_loss_is_amps():
    gail = GAIL("unread", gradient_penalty=4)
    gail.discriminator = torch.nn.Linear(2, 1, bias=False)
    gail.discriminator.weight.data = torch.tensor([[1.0, 2.0]])
    loss, means = gail.discriminator_loss(torch.tensor([[1.0, 0], [1, 1]]), torch.tensor([[0.0, -1], [0, 0]]))
    assert means.tolist() == [2, -1]
    assert loss.item() == (0 + 4) / 2 + (1 + 1) / 2 + 4 / 2 * (1 + 4)


@pytest.mark.parametrize("sees_actions", [False, True])
@pytest.mark.parametrize(
    ("expert", "length"),
    [(lambda env: 1, 4), (lambda env: int(env.place < 3), 16)],
    ids=["leaves at once", "waits at the exit"],
)
def test_the_policy_ends_its_episodes_as_the_expert_does(expert, length, sees_actions):
    settings = {"demonstrations": record(expert), "actions": sees_actions, "hidden_size": 32}
    model = PPO(signals={"gail": {"init_args": settings}}, network={"hidden_sizes": [16]}, learning_rate=1e-2)
    sizes = {"num_envs": 8, "rollout_steps": 32, "total_steps": 6000}
    trainer = train(model, Evaluation(episodes=1), env=Corridor, reward_weight=0, gamma=0.95, **sizes)
    assert trainer.callback_metrics["eval/return"] == -length
    agent = model.agent()
    assert [agent.act([place / 4]) for place in (0, 1)] == [1, 1]  # both experts go that way


def test_observations_alone_need_no_actions_of_this_env(capsys):
    folder = record(lambda env: 1, action_space=Discrete(9))
    assert "its action 'action' is Discrete(9)" in refusal(capsys, options(folder, ", actions: true"))
    assert "model.signals.gail.demonstrations 'lost'" in refusal(capsys, options("lost"))
    assert "its observation 'obs' is Box" in refusal(capsys, f"{options(folder)} --data.env CartPole-v1")

    fit(f"{options(folder)} --run_dir whole")
    fit(f"{options(folder)} --run_dir parts --trainer.max_epochs 3")
    fit(f"{options(folder)} --run_dir parts")
    assert_same_run("whole", "parts")
    last = rows("whole")[-1]
    assert last["gail/expert"] > last["gail/policy"] and last["episode/return"] <= -4


@needs_a_compiler
def test_on_a_batched_simulator_and_compiled(capsys):
    simulator = f"{TINY} --data.env tests.toy_simulators.RslRl --data.total_steps 96 --evaluation.episodes 0"
    fit(f"{simulator} --run_dir expert")
    cli("test --ckpt_path expert/checkpoints/last.ckpt --episodes 2 --record demos")
    command = f"{options('demos', ', actions: true')} {simulator}"
    fit(f"{command} --run_dir eager")
    fit_without_cpp(f"{command} --run_dir compiled --model.compile true")
    assert "Compiling the updates" in (said := capsys.readouterr().out) and "eagerly" not in said
    assert rows("compiled") == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows("eager")]


def test_two_ranks_share_one_discriminator_and_so_resume_exactly():
    command = f"{options(record(lambda env: 1))} --config overlays/ddp"
    on_ranks(2, fit, f"{command} --run_dir whole")
    on_ranks(2, fit, f"{command} --run_dir parts --trainer.max_epochs 2")
    on_ranks(2, fit, f"{command} --run_dir parts")
    assert_same_run("whole", "parts")
    assert len(checkpoint("whole")["data"]["ranks"]) == 2
