import gymnasium as gym
import pytest

from lit_ppo import load_agent
from tests.helpers import TINY, assert_same_run, cli, fit, refusal

CARTPOLE = "--data.env examples.tensor_env.CartPole"
LAST = "--ckpt_path run/checkpoints/last.ckpt"


def test_a_run_resumes_exactly_and_its_policy_plays_gymnasiums_env(capsys):
    fit(f"{TINY} {CARTPOLE} --run_dir whole")
    fit(f"{TINY} {CARTPOLE} --run_dir run --trainer.max_epochs 4")
    fit(f"{LAST} --trainer.max_epochs -1")
    assert_same_run("whole", "run")
    cli(f"test {LAST} --episodes 3")
    assert load_agent("run/checkpoints/last.ckpt").act(gym.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)
    assert "A TensorEnv has no video" in refusal(capsys, f"{LAST} --episodes 1 --video run.mp4", "test")


@pytest.mark.parametrize(
    ("env", "said"), [(CARTPOLE, "another number of envs"), ("--data.env CartPole-v1", "replayed")]
)
def test_a_resume_with_other_envs_says_that_it_starts_new_episodes(env, said, capsys):
    fit(f"{TINY} {CARTPOLE} --run_dir run --trainer.max_epochs 1")
    fit(f"{LAST} --trainer.max_epochs 2 --data.num_envs 4 {env}")
    assert said in "".join(capsys.readouterr())


def test_doctor_tries_the_resume(capsys):
    cli("doctor --data.env tests.toy_tensor_envs.Stairs --steps 300")
    assert "It will be exact" in (said := capsys.readouterr().out) and "not be exact" not in said
