import pytest

from tests.helpers import TINY, assert_equal, checkpoint, fit, rows, train


@pytest.mark.parametrize("options", ["", "--config overlays/gru --config overlays/sil --data.normalize_rewards true"])
def test_a_one_agent_env_trains_like_its_gymnasium_twin_under_ippo(options):
    fit(f"{TINY} {options} --run_dir gym")
    twin = "--data.env tests.toy_teams.Twin --data.env_kwargs.name CartPole-v1 --data.multi_agent.method ippo"
    fit(f"{TINY} {options} {twin} --run_dir zoo")
    assert [{name: zoo[name] for name in gym} for gym, zoo in zip(rows("gym"), rows("zoo"), strict=True)] == rows("gym")
    assert_equal(*(list(checkpoint(run)["state_dict"].values()) for run in ("gym", "zoo")))


def test_a_turn_based_env_trains_as_a_parallel_one_once_it_is_converted():
    trainer = train(
        env="mpe2.simple_spread_v4.env", wrappers=["pettingzoo.utils.aec_to_parallel"], num_envs=1, total_steps=1
    )
    assert trainer.callback_metrics["episode/length"] == 25
