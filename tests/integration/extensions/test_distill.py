import shutil

import pytest
import torch

from lit_ppo import PPO, Evaluation, load_agent
from tests import toy_simulators as toys
from tests.helpers import TINY, Spy, assert_equal, assert_same_run, fit, refusal, rows, train
from tests.system.cli.test_resume import CREW

SIZES = {"num_envs": 16, "rollout_steps": 16, "num_minibatches": 2, "gamma": 0.5}
TEACHER = "teacher/checkpoints/last.ckpt"


class Unpaid(toys.RslRl):
    def step(self, action):
        obs, reward, dones, extras = super().step(action)
        return obs, 0 * reward, dones, extras


def distill(**arguments):
    return {"distill": {"init_args": {"teacher": "teacher.ckpt", **arguments}}}


def test_a_student_that_sees_only_the_policys_group_reaches_nine_tenths_of_a_privileged_teacher():
    """The student's own env pays nothing, so all that it learns is from the teacher."""
    scores, data = [], SIZES | {"env_kwargs": {"secret": 0.3}, "total_steps": 256 * 30}
    for losses, own in (({}, {"env": toys.RslRl, "actor_keys": ["policy", "critic"]}), (distill(), {"env": Unpaid})):
        model = PPO(learning_rate=0.01, network={"hidden_sizes": [16]}, extra_losses=losses)
        evaluation = Evaluation(episodes=200, every_steps=10**6, env=toys.RslRl, num_envs=200)
        train(model, evaluation, spy := Spy(), **data, **own).save_checkpoint(
            "student.ckpt" if losses else "teacher.ckpt"
        )
        scores.append(spy.rows[-1]["eval/return"])
    assert scores[0] > 4.3  # the most is 4.5, and acting on the target alone gives 4.37
    assert scores[1] > 0.9 * scores[0]  # not moving gives 3.2
    assert list(load_agent("student.ckpt").policy.actor_inputs) == ["policy"]


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_the_loss_is_the_gap_to_the_action_of_a_teacher_that_keeps_its_memory_and_its_weights(env):
    data = {"env": env, "env_kwargs": {"max_episode_steps": 7}, "num_envs": 1, "rollout_steps": 10, "passes": 1}
    data |= {"num_minibatches": 1, "total_steps": 20, "chunk_length": 10}
    trainer = train(teacher := PPO(network={"memory": "gru"}), **data)
    teacher.policy.heads["action"].output.weight.data.normal_(std=0.2)
    trainer.save_checkpoint("teacher.ckpt")
    student = PPO(learning_rate=0.0, normalize_observations=False, extra_losses=distill(weight=3))
    train(student, spy := Spy(), **data)

    agent, learner = load_agent("teacher.ckpt"), student.agent()
    for (batch,), row in zip(spy.batches, spy.rows, strict=True):
        gaps, distribution = [], student.policy(batch.step, None).distribution.parts["action"]
        for t, obs in enumerate(batch.step.obs["obs"][:, 0].numpy()):
            if batch.step.first[t]:
                agent.reset()
            target = agent.act(obs)
            gaps.append(
                ((learner.act(obs) - target) ** 2).sum()
                if env == "Pendulum-v1"
                else -distribution.log_probs[t, 0, target].item()
            )
        assert row["loss/distill"] == pytest.approx(3 * sum(gaps) / 10, rel=1e-4)
    assert_equal(student.extra_losses.by_name["distill"].teacher.state_dict(), agent.policy.state_dict())


@pytest.mark.parametrize("env", ["--data.env Pendulum-v1", f"{CREW} --data.multi_agent.method mappo"])
def test_a_student_resumes_exactly_even_if_the_teachers_run_has_gone_on(env):
    fit(f"{TINY} {env} --config overlays/gru --evaluation.max_steps 7 --run_dir teacher --trainer.max_epochs 1")
    options = f"{TINY} {env} --evaluation.max_steps 7 --model.extra_losses.distill.teacher {TEACHER}"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir run --trainer.max_epochs 3")
    fit(f"--ckpt_path {TEACHER} --trainer.max_epochs 2")
    fit(f"{options} --run_dir run")
    assert_same_run("whole", "run")
    assert rows("run")[-1]["loss/distill"] > 0
    shutil.rmtree("teacher")
    assert not any("teacher" in name for name in load_agent("run/checkpoints/last.ckpt").policy.state_dict())


def test_inputs_gives_the_teacher_another_entry():
    fit(f"{TINY} --data.env tests.toy_simulators.RslRl --run_dir teacher --trainer.max_epochs 1")

    class Renamed(toys.RslRl):
        def get_observations(self):
            return {"policy": torch.zeros(self.num_envs, 7), "teacher": self.groups["policy"]}

    losses = distill(teacher=TEACHER, inputs={"policy": "teacher"})
    train(PPO(extra_losses=losses), spy := Spy(), env=Renamed, **SIZES, total_steps=256)
    batch, agent = spy.batches[0][0], load_agent(TEACHER)
    expected = [agent.act({"policy": obs}).item() for obs in batch.step.obs["teacher"][0].numpy()]
    assert batch.extras["distill/action"].flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--data.env Pendulum-v1", "the teacher acts in Discrete(2)"),
        ("--data.env tests.toy_envs.Sign", "the teacher sees obs (4,)"),
        ("--model.extra_losses.distill.inputs.oops obs", "inputs names 'oops'"),
        ("--model.extra_losses.distill.teacher missing.ckpt", "missing.ckpt"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(capsys, options, cause):
    fit(f"{TINY} --run_dir teacher --trainer.max_epochs 1")
    assert cause in refusal(capsys, f"{TINY} --model.extra_losses.distill.teacher {TEACHER} {options}")


def test_a_student_whose_mean_is_beyond_the_bounds_is_pulled_back():
    class Beyond(Spy):
        def on_train_start(self, trainer, module):
            module.policy.heads["action"].output.bias.data.fill_(1.5)

    class OnlyDistills(PPO):
        def surrogate(self, batch, log_prob, proximal):
            return 0 * log_prob

    data = {"env": "Pendulum-v1", "num_envs": 2, "rollout_steps": 8, "total_steps": 160}
    train(PPO(learning_rate=0.0), **data | {"total_steps": 16}).save_checkpoint("teacher.ckpt")
    train(OnlyDistills(learning_rate=0.01, extra_losses=distill()), spy := Beyond(), **data)
    assert spy.rows[-1]["loss/distill"] < 0.1  # it starts at 4, with actions of 2 and about 0
