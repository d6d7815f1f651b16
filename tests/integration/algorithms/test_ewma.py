from copy import deepcopy

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from lit_ppo import PPO, load_agent
from lit_ppo.types import Batch
from tests import toy_envs, toy_teams
from tests.helpers import TINY, Spy, assert_equal, checkpoint, fit, refusal, train

SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 2, "num_minibatches": 2, "total_steps": 96}


@pytest.mark.parametrize("options", ["", "--data.env Pendulum-v1 --config overlays/lstm"])
def test_with_decay_0_and_one_gradient_step_it_gives_ppos_update(options):
    options = f"{TINY} {options} --data.passes 1 --data.num_minibatches 1 --model.optimizer SGD --model.learning_rate 1"
    fit(f"{options} --run_dir ppo --trainer.max_epochs 3")
    fit(f"{options} --run_dir ewma --trainer.max_epochs 3 --model.ewma.decay 0")
    ppo, ewma = (checkpoint(folder)["state_dict"] for folder in ("ppo", "ewma"))
    torch.testing.assert_close({name: ewma[name] for name in ppo}, dict(ppo), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("network", "data"),
    [
        ({"shared": True}, {"env": toy_envs.Picky, "replay": {"min_size": 1, "updates": 2, "admit": "all"}}),
        ({"memory": "lstm"}, {"env": "Pendulum-v1", "chunk_length": 4}),
        ({"memory": "gru"}, {"env": toy_teams.Mixed, "chunk_length": 4}),
        ({}, {"env": toy_teams.Mixed, "multi_agent": {"method": "happo"}}),
    ],
)
def test_each_step_clips_against_the_decayed_mean_of_the_teams_weights_so_far(network, data):
    histories, clipped = {}, []

    class Checked(PPO):
        def loss(self, batch):
            policy = self.policy.teams[batch.step.team] if batch.step.team else self.policy
            history = histories.setdefault(batch.step.team, [])
            history.append(parameters_to_vector(policy.parameters()).detach())
            if not (isinstance(batch, Batch) and batch.action):
                return super().loss(batch)
            shares, proximal = 0.8 ** torch.arange(len(history)).flip(0), deepcopy(policy)
            torch.nn.utils.vector_to_parameters(shares @ torch.stack(history) / shares.sum(), proximal.parameters())
            now, near = (
                own(batch.step, batch.memory).distribution.log_prob(batch.action) for own in (policy, proximal)
            )
            ratio, weight = (now - near).exp(), (near - batch.log_prob).exp()
            terms = -weight * torch.minimum(ratio * batch.advantage, ratio.clamp(0.98, 1.02) * batch.advantage)
            loss = super().loss(batch)
            torch.testing.assert_close(loss, batch.mean(terms), atol=1e-5, rtol=1e-4)
            clipped.append(batch.mean((ratio - 1).abs() > 0.02))
            return loss

    train(
        Checked(learning_rate=0.01, clip_range=0.02, value_coef=0, ewma={"decay": 0.8}, network=network), **SMALL | data
    )
    assert max(clipped) > 0.1


def test_advantage_statistics_are_averaged_across_epochs():
    class Rising(toy_envs.Counter):
        def reward(self, action):
            return [0.0, 2, 9, 11][self.total]

    class Blind(Spy):
        def on_fit_start(self, trainer, module):
            module.policy.value_head.weight.data.zero_()

    model = PPO(learning_rate=0, normalize_values=False, ewma={"advantage_decay": 0.5})
    data = {"num_envs": 1, "rollout_steps": 2, "chunk_length": 2, "passes": 1, "num_minibatches": 1, "total_steps": 4}
    train(model, spy := Blind(), env=Rising, gamma=0, **data)
    first, second = (batches[0].advantage.flatten().tolist() for batches in spy.batches)
    # With the first two at half weight, three samples have the mean 7 and squares of 24.5 + 12.5 + 4 + 16.
    assert first == pytest.approx([-(0.5**0.5), 0.5**0.5])
    assert second == pytest.approx([2 / 28.5**0.5, 4 / 28.5**0.5])


def test_its_checkpoint_loads_without_an_env():
    model = PPO(ewma={"decay": 0.5}, lagrangian={"cost_limit": 1})
    train(model, env=toy_envs.Offers, **SMALL).save_checkpoint("a.ckpt")
    assert_equal(PPO.load_from_checkpoint("a.ckpt", weights_only=True).state_dict(), model.state_dict())
    assert load_agent("a.ckpt").act([1.0]) in (0, 1)


@pytest.mark.parametrize("key", ["decay", "advantage_decay"])
def test_a_decay_of_1_is_refused(key, capsys):
    assert f"model.ewma.{key} must be a number of at least 0 and below 1" in refusal(capsys, f"--model.ewma.{key} 1")
