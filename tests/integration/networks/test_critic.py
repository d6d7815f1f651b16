import pytest
from torch import nn

from lit_ppo import PPO, BadInput, load_agent
from lit_ppo.networks.layers import ELU, Linear
from tests.helpers import TINY, Spy, assert_same_run, cli, fit, refusal, rows, train

SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 1, "num_minibatches": 1, "total_steps": 64}


class Own(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 5)


def test_the_critic_differs_only_where_it_is_told_to_and_its_own_encoder_needs_trust():
    critic = {"hidden_sizes": [7, 3], "activation": "elu", "encoder": f"{__name__}.Own"}
    train(model := PPO(network={"hidden_sizes": [9], "layer_norm": True, "critic": critic}), **SMALL).save_checkpoint(
        "a"
    )
    assert [type(layer) for layer in model.policy.actor.layers] == [Linear, nn.LayerNorm, nn.SiLU]
    assert [type(layer) for layer in model.policy.critic.layers] == [Linear, nn.LayerNorm, ELU] * 2
    assert [layer.weight.shape for layer in model.policy.critic.layers[::3]] == [(7, 5), (3, 7)]
    assert model.policy.actor.layers[0].weight.shape == (9, 4)
    with pytest.raises(BadInput, match="trust"):
        load_agent("a")
    assert load_agent("a", trust=True).value([0, 0, 0, 1]) == model.agent().value([0, 0, 0, 1])


@pytest.mark.parametrize(("actor", "critic"), [("gru", None), (None, "lstm"), ("lstm", "gru")])
def test_each_has_its_own_memory_in_training_in_a_resume_and_in_an_export(actor, critic):
    network = {"memory": actor, "memory_size": 4, "critic": {"memory": critic}}
    if actor and critic:
        network["critic"]["memory_size"] = 6
    model = PPO(learning_rate=0.0, normalize_observations=False, normalize_values=False, network=network)
    train(model, spy := Spy(), env_kwargs={"max_episode_steps": 7}, **SMALL)
    for (batch,) in spy.batches:  # whole chunks give what was recorded step by step
        output = model.policy(batch.step, batch.memory)
        assert output.value.allclose(batch.value, atol=1e-5)
        assert output.distribution.log_prob(batch.action).allclose(batch.log_prob, atol=1e-5)

    options = f"{TINY} --model.network.memory {actor or 'null'} --model.network.critic.memory {critic or 'null'}"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir run --trainer.max_epochs 3")
    fit(f"{options} --run_dir run")
    assert_same_run("whole", "run")
    assert len(rows("run")) == 10
    cli("export --ckpt_path run/checkpoints/last.ckpt --output policy.onnx")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("hiden_sizes [3]", "hidden_sizes"),
        ("activation soft", "model.network.critic.activation"),
        ("hidden_sizes [0]", "model.network.critic.hidden_sizes"),
        ("activation elu --model.network.shared true", "shared"),
    ],
)
def test_bad_settings_are_refused(capsys, options, cause):
    assert cause in refusal(capsys, f"{TINY} --model.network.critic.{options}")
