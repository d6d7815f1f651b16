import numpy as np
import pytest
import torch

from lit_ppo import PPO, BadInput
from tests import toy_simulators as toys
from tests import toy_teams
from tests.helpers import Spy, train

ONE_STEP = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 16}


def symmetry(observation, action, **others):
    return {"symmetry": {"init_args": {"observation": observation, "action": action, **others}}}


class Uneven(Spy):
    def on_train_start(self, trainer, module):
        for weight in module.policy.actor_weights().values():
            weight.data.normal_(std=0.1)


def test_for_a_box_the_loss_is_the_gap_between_the_mirrored_action_and_the_action_in_the_mirrored_state():
    model = PPO(learning_rate=0.0, extra_losses=symmetry(toys.mirror_observation, "torch.neg", weight=2))
    train(model, spy := Uneven(), env=toys.RslRl, **ONE_STEP)
    agent, step = model.agent(), spy.batches[0][0].step
    seen = step.obs["policy"][step.active].numpy()
    gaps = [-agent.act({"policy": obs}) - agent.act({"policy": obs * [-1, 1]}) for obs in seen]
    assert spy.rows[0]["loss/symmetry"] == pytest.approx(2 * np.mean(np.square(gaps)), rel=1e-4)


@pytest.mark.parametrize(
    ("env", "network", "mirror", "last_choice"),
    [("CartPole-v1", {}, lambda action: 1 - action, 1), ("Pendulum-v1", {"head": "bins"}, torch.neg, 10)],
)
def test_for_a_choice_the_loss_is_the_gap_between_the_log_probabilities(env, network, mirror, last_choice):
    model = PPO(learning_rate=0.0, network=network, extra_losses=symmetry(torch.neg, mirror))
    train(model, spy := Uneven(), env=env, **ONE_STEP)
    (batch,) = spy.batches[0]
    mirrored = model.policy(batch.step._replace(obs={"obs": -batch.step.obs["obs"]}), None).distribution
    gaps = mirrored.log_prob({"action": last_choice - batch.action["action"]}) - batch.log_prob
    assert spy.rows[0]["loss/symmetry"] == pytest.approx(gaps.square().mean().item(), rel=1e-4)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_it_teaches_the_side_that_the_env_never_shows(memory):
    class OneSided(toys.RslRl):
        def restart(self, which):
            super().restart(which)
            self.groups["policy"][:, 0] = self.groups["policy"][:, 0].abs()

        def advance(self, action):  # the best action is 0.8 for any target, so nothing carries over to the other side
            return super().advance(action - 0.8 + self.groups["policy"][:, :1])

    losses = symmetry(toys.mirror_observation, torch.neg)
    model = PPO(
        learning_rate=0.01,
        network={"hidden_sizes": [16], **({"memory": memory, "memory_size": 8} if memory else {})},
        extra_losses=losses,
    )
    train(model, env=OneSided, num_envs=16, rollout_steps=16, num_minibatches=2, gamma=0.5, total_steps=256 * 25)
    actions = [model.agent().act({"policy": np.float32([target, 0])}).item() for target in (0.7, -0.7)]
    assert actions == pytest.approx([0.8, -0.8], abs=0.25)


@pytest.mark.parametrize(
    ("mirror", "cause"), [("nowhere.mirror", "cannot import"), ("math.pi", "not a function"), (torch.sum, r"\[16, 4\]")]
)
def test_a_bad_mirror_is_refused(mirror, cause):
    with pytest.raises(BadInput, match=cause):
        train(PPO(extra_losses=symmetry(mirror, torch.neg)), **ONE_STEP)


def test_under_happo_only_the_actors_have_a_mirror_loss():
    def same(parts):
        return parts

    model = PPO(extra_losses={"symmetry": {"observation": same, "action": same}})
    logged = train(model, env=toy_teams.Crew, multi_agent={"method": "happo"}, **ONE_STEP).callback_metrics
    assert {team for team in model.policy.teams if f"loss/symmetry/{team}" not in logged} == {"critic"}
