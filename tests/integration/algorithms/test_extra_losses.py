import math

import pytest

from lit_ppo import PPO
from lit_ppo.support.errors import BadInput, TrainingError
from tests import toy_envs
from tests.helpers import TINY, Spy, assert_same_run, checkpoint, fit, refusal, rows, train
from tests.ranks import Pull

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 1}
PULL = "--model.extra_losses.pull.class_path tests.ranks.Pull"


def observed(batch, output, policy, scale=1.0):
    return scale * batch.step.obs["obs"][..., 0] + 0 * output.value


def test_terms_are_averaged_over_the_real_steps_added_logged_and_trained():
    terms = {"seen": {"class_path": observed, "init_args": {"scale": 10}}, "pull": Pull(to=2)}
    model = PPO(extra_losses=terms, optimizer="SGD", learning_rate=0.1, max_grad_norm=None)
    train(model, spy := Spy(), env=toy_envs.vector, env_kwargs={"mode": "NextStep"}, **SMALL)
    (row,) = spy.rows
    assert (row["loss/seen"], row["loss/pull"]) == pytest.approx((10, 4))  # 0, 1 and 2, but not the filler's 3
    assert row["loss/total"] == pytest.approx(row["loss/policy"] + row["loss/value"] / 2 + 14)
    assert terms["pull"].weight.item() == pytest.approx(0.1 * 2 * 2)


def test_a_terms_weights_resume_exactly_and_cannot_be_dropped(capsys):
    options = f"{TINY} {PULL} --data.env tests.toy_teams.Mixed --data.total_steps 128"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir run --trainer.max_epochs 2")
    resume = "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1"
    assert "extra_losses.term_pull.weight cannot be" in refusal(capsys, f"{resume} --model.extra_losses.pull null")
    fit(resume)
    assert_same_run("whole", "run")
    assert checkpoint("run")["state_dict"]["extra_losses.term_pull.weight"] > 0 and "loss/pull/scout" in rows("run")[0]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("value tests.ranks.Pull", "is none of policy, value"),
        ("mine nowhere.Loss", "model.extra_losses.mine: cannot import"),
        ("mine torch.nn.ReLU", "called as (batch, output, policy)"),
        ("class_path tests.ranks.Pull", "needs a name for each entry"),
        ("mine '{class_path: tests.ranks.Pull, init_args: {too: 1}}'", "'too'"),
    ],
)
def test_a_bad_term_is_refused(option, cause, capsys):
    assert cause in refusal(capsys, f"--model.extra_losses.{option}")


def test_a_term_of_another_shape_or_a_nan_is_named():
    with pytest.raises(BadInput, match=r"extra_losses.mine must give .* \[1, 16\] here, but gave \[16\]"):
        train(PPO(extra_losses={"mine": lambda batch, output, policy: output.value[0]}), **SMALL)
    with pytest.raises(TrainingError, match="loss/mine became NaN"):
        train(PPO(extra_losses={"mine": lambda batch, output, policy: output.value * math.nan}), **SMALL)
