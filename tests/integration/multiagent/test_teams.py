import math
from copy import deepcopy

import pytest
import torch
from pettingzoo import ParallelEnv
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback

from lit_ppo import PPO
from lit_ppo.types import Batch, ReplayBatch
from tests import toy_teams
from tests.first_ratio import recording_log_probs
from tests.helpers import TINY, Spy, assert_equal, fit, refusal, train

METHODS = ["ippo", "mappo", "happo"]
RAW = {"normalize_observations": False, "normalize_values": False}
ONCE = {"num_envs": 2, "passes": 1, "num_minibatches": 1, "total_steps": 1}


class Linear(Spy):
    """Each critic outputs a tenth of the last number that it sees."""

    def on_fit_start(self, trainer, module):
        for policy in module.policy.teams.values():
            if policy.has_critic:
                policy.value_head.weight.data.zero_()[0, -1] = 0.1


def targets(env, method, env_kwargs, **data):
    """By (team, agent, t), from one epoch."""
    model = PPO(learning_rate=0, network={"hidden_sizes": []}, sil={"normalize": "replay" not in data}, **RAW)
    options = {"gamma": 0.5, "gae_lambda": 1}
    data = ONCE | options | {"multi_agent": {"method": method}, "normalize_advantages": False} | data
    train(model, spy := Linear(), env=env, env_kwargs=env_kwargs, **data)
    found = {}
    for batch in (batch for batch in spy.batches[0] if isinstance(batch, Batch)):
        obs, active = batch.step.obs, batch.step.active
        places = obs["obs"][active] if "obs" in obs else obs["@state"][active] / 10
        for place, target, advantage in zip(places, batch.target[active], batch.advantage[active], strict=True):
            numbers = pytest.approx([target.item(), advantage.item()], abs=1e-5)
            assert found.setdefault((batch.step.team, *place.tolist()), numbers.expected) == numbers
    return found, spy


@pytest.mark.parametrize(("rollout_steps", "whole_episodes"), [(2, False), (4, False), (2, True)])
def test_a_central_critic_bootstraps_from_the_final_state(rollout_steps, whole_episodes):
    cut = {"spans": [(0, 2), (0, 2)], "truncate": True}
    sizes = {"rollout_steps": rollout_steps, "whole_episodes": whole_episodes}
    # The value is t, so the final state is worth 2, and the next episode's first 0. Rewards are 1, 2 and 2, 4.
    found, _ = targets(toy_teams.Crew, "mappo", cut, **sizes)
    expected = {("crew", 0, 0): 2.5, ("crew", 0, 1): 3, ("crew", 1, 0): 4.5, ("crew", 1, 1): 5}
    assert {key: target for key, (target, _) in found.items()} == pytest.approx(expected)
    found, _ = targets(toy_teams.Crew, "happo", cut, **sizes)
    assert [found["critic", t][0] for t in (0, 1)] == pytest.approx([6.5, 7])
    assert [found[f"crew_{i}", i, t][1] for i in (0, 1) for t in (0, 1)] == pytest.approx([6.5, 6] * 2)


@pytest.mark.parametrize(("truncate", "expected"), [(False, 4), (True, 4 + 0.5 * 0.2)])
@pytest.mark.parametrize("whole_episodes", [False, True])
def test_an_agent_that_leaves_early_ends_on_its_own_last_observation(truncate, expected, whole_episodes):
    spans = {"spans": [(0, 4), (1, 2)], "truncate": truncate}
    found, _ = targets(toy_teams.Crew, "ippo", spans, rollout_steps=4, whole_episodes=whole_episodes)
    assert {key[2]: target for key, (target, _) in found.items() if key[1] == 1} == pytest.approx({1: expected})


def test_without_a_state_the_critic_sees_all_observations():
    found, spy = targets(toy_teams.Stateless, "mappo", {"spans": [(0, 2), (0, 2)], "truncate": True}, rollout_steps=2)
    assert found["crew", 0, 1][0] == pytest.approx(2 + 0.5 * 0.2)
    assert set(spy.batches[0][0].step.obs) == {"obs", "@agents/crew_0", "@agents/crew_1"}


def test_pettingzoos_own_state_method_counts_as_none_even_without_metadata():
    class Bare(toy_teams.Stateless):
        metadata, state = property(lambda self: object().metadata), ParallelEnv.state

    _, spy = targets(Bare, "mappo", {"spans": [(0, 2), (0, 2)]}, rollout_steps=2)
    assert set(spy.batches[0][0].step.obs) == {"obs", "@agents/crew_0", "@agents/crew_1"}


@pytest.mark.parametrize("method", METHODS)
def test_an_agent_that_has_left_gives_no_gradient_and_is_in_no_statistic(method):
    class Check(Spy):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if "obs" in batch.step.obs:
                obs, active = batch.step.obs["obs"].requires_grad_(), batch.step.active
                (gradient,) = torch.autograd.grad(module.ppo_loss(batch), obs)
                assert (gradient.abs().sum(-1) > 0).tolist() == active.tolist()
                assert batch.advantage[active].mean() == pytest.approx(0, abs=1e-5)
                assert batch.advantage[active].std() == pytest.approx(1)
                self.batches[-1].append(int(active.sum()))

    model = PPO(entropy_coef=0.1, learning_rate=0)
    teams = {"method": method, "teams": "each"}
    train(model, spy := Check(), env=toy_teams.Crew, rollout_steps=5, multi_agent=teams, **ONCE)
    assert sorted(spy.batches[0]) == [2 * 3, 2 * 5, 2 * 5]
    assert model.policy.teams["crew_2"].inputs.entries["obs"].normalizer.statistics.mean.tolist() == [2, 1]
    row = spy.rows[0]
    assert (row["env_steps"], row["episode/length"], row["episode/return"]) == (10, 5, 15 + 30 + 18)
    assert [row[f"episode/return/crew_{i}"] for i in range(3)] == [15, 30, 18]
    assert ("loss/value/crew_0" in row, "loss/value/critic" in row) == (method != "happo", method == "happo")


@pytest.mark.parametrize("memory", [None, "lstm"])
@pytest.mark.parametrize("method", METHODS)
def test_training_sees_the_distributions_that_acted(method, memory):
    """With mixed spaces, masks, agents that come and go, and statistics that move. The env checks the actions."""
    acted, trained = [], []

    class Check(Callback):
        def on_fit_start(self, trainer, module):
            for head in (head for team in module.policy.teams.values() for head in team.heads.values()):
                head.output.weight.data *= 100

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            output, real = module.policy(batch.step, batch.memory), batch.step.active
            distribution, value = output.distribution, output.value
            torch.testing.assert_close(value[real], batch.value[real])
            torch.testing.assert_close(distribution.log_prob(batch.action)[real], batch.log_prob[real])
            trained.extend(batch.log_prob[real].tolist() if batch.action else [])

    data = ONCE | {"rollout_steps": 5, "chunk_length": 3, "total_steps": 70, "critic_keys": ["secret"]}
    model, teams = PPO(learning_rate=0, network={"memory": memory}), {"method": method, "agent_ids": True}
    with recording_log_probs(acted):
        train(model, Check(), env=toy_teams.Mixed, multi_agent=teams, **data)
    assert len(trained) == 10 * (7 + 4 + 4 + 7)
    assert (torch.tensor(trained)[:, None] - torch.cat(acted)).abs().amin(1).max() < 1e-5


@pytest.mark.parametrize("method", ["ippo", "mappo"])
def test_discrete_and_continuous_agents_both_move_towards_what_pays(method):
    """Each earns the sum of its own action, and the output biases start at 0."""
    data = ONCE | {"num_envs": 8, "rollout_steps": 28, "gamma": 0}
    train(model := PPO(), env=toy_teams.Mixed, multi_agent={"method": method}, **data)
    pilot, gunner = (model.policy.teams[team].heads["action"].output.bias for team in ("pilot", "gunner"))
    assert pilot[0] < 0 < pilot[-1] and (gunner > 0).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_step_moves_only_its_own_team_and_is_clipped_alone(method):
    class Check(Spy):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            super().on_train_batch_start(trainer, module, batch, batch_idx)
            self.before = [[weight.clone() for weight in team.parameters()] for team in module.policy.teams.values()]

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            gradients = []
            for (name, team), before in zip(module.policy.teams.items(), self.before, strict=True):
                if name == batch.step.team or (not batch.step.team and name != "crew_2"):
                    gradients.append(torch.cat([weight.grad.flatten() for weight in team.parameters()]))
                else:
                    assert_equal(list(team.parameters()), before)
            # HAPPO's joint replay step moves several teams, whose gradients are clipped as one vector.
            assert all(gradient.any() for gradient in gradients)
            assert torch.cat(gradients).norm() == pytest.approx(1e-3, rel=0.02)

    class Deserter(toy_teams.Crew):
        """The last agent is there for one step of the first episode, which earns nothing and so is not replayed."""

        episodes = 0

        def step(self, actions):
            self.episodes += self.t == 0
            self.spans = [(0, 4), (0, 4), (0, 0)]
            return super().step(actions)

        def reward(self, i, actions):
            return 100.0 * self.t * (self.episodes > 1) - 1

    model = PPO(max_grad_norm=1e-3, entropy_coef=0.1, sil={"coef": 100, "value_coef": 1}, **RAW)
    data = {"num_envs": 1, "rollout_steps": 4, "passes": 2, "num_minibatches": 2, "total_steps": 12}
    options = {
        "multi_agent": {"method": method, "teams": "each"},
        "replay": {"min_size": 1, "updates": 1, "admit": "positive"},
    }
    train(model, spy := Check(), env=Deserter, normalize_advantages=False, **data, **options)
    assert [sum(batch.step.team == "crew_2" for batch in epoch) for epoch in spy.batches] == [2, 0, 0]
    assert sum(isinstance(batch, ReplayBatch) for batch in spy.batches[-1]) == (1 if method == "happo" else 2)


@pytest.mark.parametrize("method", METHODS)
def test_a_team_that_does_not_train_keeps_its_weights_and_adams_state_bit_for_bit(method):
    """Momentum or weight decay would move it, if it got a gradient of zero rather than none."""
    states = {"crew_0": [], "crew_1": []}

    def keep(trainer, module):
        for team, found in states.items():
            weights = list(module.policy.teams[team].parameters())
            found.append(deepcopy([weights, [trainer.optimizers[0].state[weight] for weight in weights]]))

    data = {"num_envs": 1, "rollout_steps": 8, "passes": 2, "num_minibatches": 2, "total_steps": 24}
    data |= {"env_kwargs": {"spans": [(0, 100), (0, 6)]}, "multi_agent": {"method": method, "teams": "each"}}
    train(PPO(optimizer="torch.optim.AdamW"), LambdaCallback(on_train_epoch_end=keep), env=toy_teams.Crew, **data)

    first, _, last = states["crew_1"]  # it leaves in the first epoch
    assert any(state["exp_avg"].any() for state in first[1])
    assert_equal(last, first)
    assert [adam[0]["step"] for _, adam in states["crew_0"]] == [4, 8, 12]


def test_happo_replays_the_joint_action_of_the_active_agents_against_the_summed_return():
    replay = {"min_size": 1, "updates": 1, "alpha": 0}
    _, spy = targets(toy_teams.Crew, "happo", {"spans": [(0, 2), (0, 1)]}, rollout_steps=2, num_envs=1, replay=replay)
    assert sorted(spy.batches[0][-1].returns[0].tolist()) == [2, 3 + 0.5 * 2]
    # Two coins at the first step and one at the second, each of which beats the critic.
    assert spy.rows[0]["sil/policy_loss"] == pytest.approx(3 * math.log(2) / 64, rel=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--data.multi_agent.teams shared", "pilot_0 and gunner cannot share"),
        (
            "--data.multi_agent.teams auto --data.multi_agent.teams '{a: [scout]}'",
            "leaves out pilot_0, pilot_1, gunner",
        ),
        ("--data.multi_agent.teams all", "one of auto, shared, each"),
        ("--model.network.shared true", "any data.multi_agent.method but ippo"),
        ("--data.vectorization native", "cannot be native"),
        ("--data.env CartPole-v1 --data.critic_keys x", "is not a Dict"),
    ],
)
def test_bad_teams_are_refused_on_the_command_line(options, cause, capsys):
    assert cause in refusal(capsys, f"--data.env tests.toy_teams.Mixed {options}")


def test_a_resume_on_an_env_that_lists_its_agents_in_another_order_is_refused(capsys):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1 --data.env tests.toy_teams.Crew --data.env_kwargs.names [a,b,c]")
    change = "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 2 --data.env_kwargs.names [b,a,c]"
    message = refusal(capsys, change)
    assert "the agents ['a', 'b', 'c'], but data.env has ['b', 'a', 'c']" in message
