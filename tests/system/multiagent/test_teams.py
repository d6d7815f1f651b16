import pytest
import torch
from mpe2 import simple_spread_v4

from lit_ppo import PPO
from tests import toy_teams
from tests.helpers import Spy, train

RAW = {"normalize_observations": False, "normalize_values": False}


ONCE = {"num_envs": 2, "passes": 1, "num_minibatches": 1, "total_steps": 1}


def test_the_central_critic_bootstraps_from_the_final_state_at_max_cycles():
    outcomes = []

    def env():
        def noted(actions):
            result = step(actions)
            outcomes.append((sum(result[1].values()), torch.tensor(made.state())))
            return result

        made = simple_spread_v4.parallel_env(N=2, max_cycles=2)
        step, made.step = made.step, noted
        return made

    model = PPO(learning_rate=0, network={"hidden_sizes": []}, **RAW)
    data = ONCE | {"num_envs": 1, "rollout_steps": 2, "chunk_length": 2, "gamma": 0.5, "gae_lambda": 0}
    train(model, spy := Spy(), env=env, multi_agent={"method": "happo"}, **data)
    weight = model.policy.teams["critic"].value_head.weight[0]
    expected = [reward + 0.5 * (weight @ state).item() for reward, state in outcomes]
    assert spy.batches[0][-1].target[:, 0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("teams", "can_differ"),
    [
        ({"method": "mappo"}, False),
        ({"method": "mappo", "agent_ids": True}, True),
        ({"method": "ippo", "teams": "each"}, True),
        ({"method": "happo"}, True),
    ],
)
def test_four_alike_agents_split_into_pairs_only_if_they_can_tell_themselves_apart(teams, can_differ):
    data = {"num_envs": 4, "rollout_steps": 32, "passes": 4, "num_minibatches": 1, "total_steps": 128 * 20}
    model = PPO(learning_rate=0.03, anneal=False, network={"hidden_sizes": [8]})
    train(model, spy := Spy(), env=toy_teams.Pairs, multi_agent=teams, **data)
    returns = torch.tensor([row["episode/return"] for row in spy.rows])
    # 2 p^2 (1 - p)^2 is at most 0.125, and the mean of 2,000 episodes has a deviation of 0.0074.
    assert returns[-1] > 0.95 if can_differ else returns.mean() < 0.15


def test_happo_finds_a_best_joint_action_where_simultaneous_updates_would_clash():
    data = {"num_envs": 4, "rollout_steps": 32, "passes": 4, "num_minibatches": 1, "total_steps": 128 * 15}
    model = PPO(learning_rate=0.03, anneal=False, network={"hidden_sizes": [8]})
    assert (
        train(model, env=toy_teams.Game, multi_agent={"method": "happo", "fixed_order": True}, **data).callback_metrics[
            "episode/return"
        ]
        > 1.9
    )
