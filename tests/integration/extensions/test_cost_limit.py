import pytest
import torch

from lit_ppo import PPO
from tests import toy_envs, toy_teams
from tests.helpers import TINY, Spy, checkpoint, fit, refusal, rows, train

RAW = {"normalize_observations": False, "normalize_values": False, "network": {"hidden_sizes": []}}
ONCE = {"num_envs": 1, "passes": 1, "num_minibatches": 1, "total_steps": 1, "gamma": 0.5, "gae_lambda": 1}
OFFERS = f"{TINY} --data.env tests.toy_envs.Offers"


def held_at(multiplier):
    return {"multiplier_init": multiplier, "learning_rate": 0, "damping": 0}


@pytest.mark.parametrize("whole_episodes", [False, True])
@pytest.mark.parametrize(("truncate", "returns"), [(False, [0.5, 1, 1]), (True, [1.25, 2.5, 4])])
def test_cost_advantages_bootstrap_only_at_a_truncation_and_enter_the_policys(truncate, returns, whole_episodes):
    class Linear(Spy):
        """The value is 0, and the cost's is twice the observation."""

        def on_fit_start(self, trainer, module):
            module.policy.value_head.weight.data.zero_()
            module.policy.cost_head.weight.data.fill_(2)
            module.policy.cost_normalizer.observe_rewards(torch.ones(1))  # so that it counts in units of 1

    data = ONCE | {"rollout_steps": 3, "chunk_length": 3, "whole_episodes": whole_episodes}
    model, options = PPO(learning_rate=0, lagrangian=held_at(3), **RAW), {"truncate": truncate, "six_values": True}
    trainer = train(model, spy := Linear(), env=toy_envs.Costly, env_kwargs=options, normalize_advantages=False, **data)
    ((batch,),) = spy.batches
    # Costs are 0, 0.5 and 1, and the last observation is worth 6. Rewards are 1, 2 and 3.
    returns = torch.tensor(returns)
    cost_advantage = returns - torch.tensor([0, 2, 4])
    torch.testing.assert_close(batch.advantage[:, 0], (torch.tensor([2.75, 3.5, 3]) - 3 * cost_advantage) / 4)
    target = (returns - returns.mean()) / returns.std(correction=0)
    torch.testing.assert_close(batch.signals["cost"].target[:, 0], target)
    metrics, cost_loss = trainer.callback_metrics, ((torch.tensor([0, 2, 4]) - target) ** 2).mean()
    torch.testing.assert_close(metrics["loss/cost_value"], cost_loss)
    torch.testing.assert_close(metrics["loss/total"], metrics["loss/policy"] + (metrics["loss/value"] + cost_loss) / 2)


@pytest.mark.parametrize("six_values", [False, True])
@pytest.mark.parametrize("method", ["ippo", "mappo", "happo"])
def test_every_agent_answers_for_the_summed_cost(method, six_values):
    class Charged(toy_teams.Crew):
        def reward(self, i, actions):
            return 0.0

        def info(self, i):
            return {"cost": i * self.t}

        def step(self, actions):
            seen, rewards, *ends, infos = result = super().step(actions)
            if not six_values:
                return result
            return seen, rewards, {agent: info.pop("cost") for agent, info in infos.items()}, *ends, infos

    class Blind(Spy):
        def on_fit_start(self, trainer, module):
            for policy in module.policy.teams.values():
                if policy.has_critic:
                    policy.value_head.weight.data.zero_()

    data = ONCE | {"rollout_steps": 2, "chunk_length": 2, "normalize_advantages": False}
    env = {"env": Charged, "env_kwargs": {"spans": [(0, 2)] * 3}, "multi_agent": {"method": method}}
    train(PPO(learning_rate=0, lagrangian=held_at(1), **RAW), spy := Blind(), **env, **data)
    advantages = torch.cat([batch.advantage for batch in spy.batches[0] if batch.action], dim=1)
    assert advantages.T.tolist() == [[-(3 + 6 / 2) / 2, -6 / 2]] * 3  # the steps cost 3 and 6


def test_the_costs_unit_does_not_matter():
    for price in (1, 1024):
        fit(f"{OFFERS} --run_dir {price} --data.env_kwargs.price {price} --model.lagrangian.cost_limit {2 * price}")
    for cheap, dear in zip(rows("1"), rows("1024"), strict=True):
        assert cheap["lagrangian/multiplier"] == pytest.approx(dear["lagrangian/multiplier"])
        assert cheap["loss/total"] == pytest.approx(dear["loss/total"], abs=1e-5)


def test_the_multiplier_sees_each_epochs_own_episodes_and_is_logged_with_the_limit():
    class Dearer(toy_envs.Counter):
        def info(self):
            return {"cost": self.episode + 1}

    data = ONCE | {"rollout_steps": 2, "total_steps": 8}
    train(PPO(lagrangian={"cost_limit": 4, "learning_rate": 0.1, "damping": 0}), spy := Spy(), env=Dearer, **data)
    assert "lagrangian/cost" not in spy.rows[0] and [row["lagrangian/cost"] for row in spy.rows[1:3]] == [3, 6]
    assert [row["lagrangian/multiplier"] for row in spy.rows] == pytest.approx([0, 0, 0.05, 0.05])
    assert spy.rows[-1]["lagrangian/cost_limit"] == 4


def test_with_no_cost_it_trains_as_ppo_and_then_fails(capsys):
    fit(f"{TINY} --run_dir plain")
    fit(f"{TINY} --run_dir limited --config overlays/lagrangian", 2)
    assert capsys.readouterr().out.count("The run will fail if none does") == 1
    plain, limited = (checkpoint(folder)["state_dict"] for folder in ("plain", "limited"))
    torch.testing.assert_close({name: limited[name] for name in plain}, dict(plain))


@pytest.mark.parametrize("admit", ["positive", "all"])
def test_only_episodes_that_kept_the_limit_are_imitated(admit):
    class Varied(toy_envs.Counter):
        """Episodes cost 0.3, 0.6 and 0 in turn."""

        def observe(self):
            return self.episode

        def info(self):
            return {"cost": [0.1, 0.2, 0][self.episode % 3]}

    data = ONCE | {"rollout_steps": 2, "total_steps": 18, "replay": {"admit": admit}}
    trainer = train(PPO(lagrangian={"cost_limit": 0.3}), env=Varied, **data)
    stored = trainer.datamodule.state_dict()["ranks"][0]["replay"]["buffers"]["_extra_state"]["replay"]["steps"]["obs"][
        "obs"
    ]
    assert stored.flatten().tolist() == [episode for episode in (0, 2, 3, 5) for _ in range(3)]


def test_a_new_limit_on_resume_is_applied_and_empties_the_replay(capsys):
    fit(f"{OFFERS} --run_dir run --config overlays/sil --model.lagrangian.cost_limit 8 --trainer.max_epochs 2")
    fit("--ckpt_path run/checkpoints/last.ckpt --model.lagrangian.cost_limit 0.5 --trainer.max_epochs 3")
    assert "earned under another limit on cost" in capsys.readouterr().out
    assert [(row["lagrangian/cost_limit"], row["sil/stored_steps"]) for row in rows("run")[1:]] == [(8, 64), (0.5, 0)]
    assert "model.lagrangian: on -> None" in refusal(
        capsys, "--ckpt_path run/checkpoints/last.ckpt --model.lagrangian null"
    )


def test_the_overlay_keeps_a_presets_limit_and_a_bad_one_is_refused(capsys):
    fit(f"{OFFERS} --run_dir run --model.lagrangian.cost_limit 3 --config overlays/lagrangian --trainer.max_epochs 1")
    assert rows("run")[0]["lagrangian/cost_limit"] == 3 and "eval/cost" in rows("run")[0]
    assert "model.lagrangian.cost_limit must be a number of at least 0" in refusal(
        capsys, "--model.lagrangian.cost_limit -1"
    )
