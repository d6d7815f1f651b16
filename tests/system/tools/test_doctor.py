import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from torch import nn

from lit_ppo.networks.actor_critic import ActorCritic
from tests import toy_simulators
from tests.helpers import cli, refusal

# A sound env, and a fault to plant in it. Each begins late, where the library's own checker does not look.
ENV = """
import gymnasium as gym
import numpy as np

class Env(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(3)

    def __init__(self, fault=""):
        self.fault, self.total = fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {"action_mask": np.array([1, 0, 1])}

    def observe(self):
        sources = {"ignored seed": np.random.default_rng(), "global": np.random}
        source = sources.get(self.fault, self.np_random) if self.t >= 9 else self.np_random
        return (source.random(2) + [0, self.has("outside")]).astype(float if self.fault == "float64" else np.float32)

    def has(self, fault):
        return self.fault == fault and self.t == 9

    def step(self, action):
        assert action != 1, "an illegal action"
        self.t, self.total = self.t + 1, self.total + 1
        if self.has("raises"):
            raise KeyError("the simulator broke")
        rewards = {"silent": 0.0, "huge": 1e3}
        reward = np.nan if self.has("nan") else rewards.get(self.fault, 1.0)
        reward += self.fault == "wears out" and self.total > 300 and self.t == 20
        ended = self.fault == "survivable" and self.np_random.random() < 0.1
        truncated = self.t == 20 and self.fault not in ("endless", "survivable")
        info = {"total": self.total} if self.fault == "counts" else {}
        mask = np.array([1, 0, 1]) * (not self.has("mask"))
        return self.observe(), reward, ended, truncated, info | {"action_mask": mask}
"""
SMALL = "--data.num_envs 2 --data.rollout_steps 32 --steps 130"


class Noisy(nn.Identity):
    def forward(self, x):
        return nn.functional.dropout(x, training=True)


def not_a_number(batch, output, policy):
    return output.value * np.nan


def findings(capsys, options, code):
    """All but those that are fine, by level and topic. Each must say what to do."""
    Path("planted.py").write_text(ENV)
    cli(f"doctor {SMALL} {options}", code)
    assert {path.name for path in Path().iterdir()} <= {"planted.py", "__pycache__"}
    output = re.sub(r"\n {20,}", " ", capsys.readouterr().out)
    found = [re.split(r"\s{2,}", line, maxsplit=2) for line in output.splitlines() if "  " in line]
    assert all(" -> " in text for level, _, text in found if level != "ok")
    return {(level, topic): text for level, topic, text in found if topic != "env speed" or level == "ok"}


def bad(found):
    return {key: text for key, text in found.items() if key[0] in ("warning", "problem")}


def test_a_sound_env_gets_a_full_report_and_no_complaint(capsys):
    found = findings(capsys, "--data.env planted.Env --config overlays/lstm", 0)
    assert not bad(found)
    expected = {
        "spaces": "actions Discrete(3)",
        "encoders": "2 numbers -> LSTM",
        "env checker": "check_env passes",
        "masks": "67% of the choices",
        "costs": "none",
        "reward scale": "20 an episode",
        "episodes": "12 ended, with a length of 20",
        "seeding": "Repeatable",
        "resume": "will be exact",
        "recomputing": "were stored",
    }
    assert [topic for topic, text in expected.items() if text not in found["ok", topic]] == []


@pytest.mark.parametrize(
    ("fault", "level", "topic", "words"),
    [
        ("outside", "problem", "observations", "'obs' is outside its space: the number at [1]"),
        ("'ignored seed'", "problem", "seeding", "ignores its seed"),
        ("nan", "problem", "playing", "NaN in its reward at step 9"),
        ("endless --steps 250", "warning", "episodes", "A continuing task"),
        ("endless --steps 250 --data.whole_episodes true", "problem", "episodes", "data.whole_episodes"),
        ("mask", "problem", "playing", "mask with no legal choice"),
        ("raises", "problem", "playing", "planted.py, line"),
        ("survivable", "warning", "episodes", "No time limit"),
        ("global", "warning", "seeding", "global generator"),
        ("global", "warning", "resume", "will not be exact"),
        ("'wears out'", "warning", "resume", "went on differently"),
        ("float64", "note", "env checker", "dtype"),
        ("counts", "warning", "env checker", "info"),
        (f"none --model.extra_losses.mine {__name__}.not_a_number", "problem", "loss", "loss/mine became NaN"),
        ("none --data.info_keys [action_masks]", "problem", "info", "the env gives 'action_mask'"),
        ("none --data.info_keys [rare]", "warning", "info", "No env gave"),
        ("endless --steps 250 --config overlays/sil", "problem", "episodes", "data.replay"),
        ("silent", "warning", "reward scale", "was 0"),
        ("huge --model.normalize_values false", "warning", "reward scale", "model.normalize_values"),
        ("none --config overlays/lagrangian", "warning", "costs", "no cost"),
        (f"none --model.network.encoder {__name__}.Noisy", "problem", "recomputing", "(Noisy) gives random"),
    ],
)
def test_each_planted_fault_is_found(fault, level, topic, words, capsys):
    found = findings(capsys, f"--data.env planted.Env --data.env_kwargs.fault {fault}", int(level == "problem"))
    assert words in found[level, topic]
    assert {own for _, own in bad(found)} <= ({"seeding", "resume"} if topic in ("seeding", "resume") else {topic})


def test_acting_that_differs_from_the_training_path_is_found(capsys, monkeypatch):
    act = ActorCritic.act
    monkeypatch.setattr(
        ActorCritic,
        "act",
        lambda self, step, *args, **kwargs: act(self, step._replace(obs={"obs": -step.obs["obs"]}), *args, **kwargs),
    )
    assert list(bad(findings(capsys, "--data.env planted.Env", 1))) == [("problem", "recomputing")]


def test_a_wrapper_with_statistics_is_not_taken_for_an_ignored_seed(capsys):
    found = findings(capsys, "--data.wrappers gymnasium.wrappers.NormalizeObservation", 0)
    assert "A wrapper keeps state" in found["warning", "env checker"] and ("ok", "resume") in found


class Remembers(gym.RewardWrapper):
    total = 0

    def reward(self, reward):
        self.total += 1
        return reward + self.total


@pytest.mark.parametrize(("steps", "level", "words"), [(50, "note", "Unknown"), (600, "warning", "will not be exact")])
def test_a_resume_is_judged_only_in_an_episode_after_the_first(steps, level, words, capsys):
    options = f"--data.env tests.toy_envs.Constant --data.env_kwargs.length 500 --data.wrappers {__name__}.Remembers"
    assert words in findings(capsys, f"{options} --steps {steps}", 0)[level, "resume"]


def test_an_env_that_forgets_to_seed_its_generator_is_accepted(capsys, monkeypatch):
    monkeypatch.setattr("tests.toy_envs.Constant.t", 0, raising=False)
    monkeypatch.setattr("tests.toy_envs.Constant.reset", lambda self, seed=None, options=None: (self._obs(), {}))
    monkeypatch.setattr("tests.toy_envs.Constant.info", lambda self: {})
    assert ("ok", "env checker") in findings(
        capsys, "--data.env tests.toy_envs.Constant --data.env_kwargs.length 1e9", 0
    )


def test_an_integer_that_would_wrap_round_is_found(capsys, monkeypatch):
    monkeypatch.setattr("tests.toy_envs.Counter.observation_space", Box(0, 255, (1,), np.uint8))
    monkeypatch.setattr("tests.toy_envs.Counter.observe", lambda self: np.array([100 * self.t]))
    found = findings(capsys, "--data.env tests.toy_envs.Counter --data.env_kwargs.length 9", 1)
    assert "'obs' holds 300" in found["problem", "playing"] and "outside its space" in found["problem", "playing"]


def test_what_the_librarys_checker_refuses_is_passed_on(capsys):
    assert "np_random" in findings(capsys, "--data.env tests.toy_envs.Unseeded", 1)["problem", "env checker"]


@pytest.mark.parametrize(
    "options",
    [
        "--config speaker_listener",
        "--data.env tests.toy_teams.Mixed --data.critic_keys secret --config overlays/gru",
        "--data.env tests.toy_envs.Picky --data.env_kwargs.source method --data.vectorization async",
        "--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [40,40,3]",
        "--data.env tests.toy_envs.Costly --data.env_kwargs.six_values true --model.lagrangian.cost_limit 1",
        "--data.vectorization native",
    ],
)
def test_every_kind_of_policy_is_examined_to_the_end(options, capsys):
    found = findings(capsys, options, 0)
    assert ("ok", "recomputing") in found and (("ok", "resume") in found) == ("native" not in options)


def test_an_agents_faults_are_found_by_name(capsys, monkeypatch):
    found = findings(capsys, "--data.env tests.toy_teams.Mixed --data.env_kwargs.dead_end [1,2]", 1)
    assert "pilot_1" in found["problem", "playing"]
    monkeypatch.setattr("tests.toy_teams.Crew.observation_space", lambda *_: Box(0, 3, (2,), np.float32))
    assert "of crew is outside" in findings(capsys, "--data.env tests.toy_teams.Crew", 1)["problem", "observations"]


def test_bad_input(capsys):
    assert "Did you mean CartPole-v1?" in refusal(capsys, "--data.env CartPol-v1", "doctor")
    assert "Did you mean data.gamma?" in refusal(capsys, "--data.gama 1", "doctor")
    assert "no checkpoint at" in refusal(capsys, "--init_from nowhere.ckpt", "doctor")
    assert refusal(capsys, "--steps 0", "doctor").startswith("Error: --steps must be a whole number")


def test_an_env_that_slips_passes_once_its_wide_bounds_are_settled(capsys):
    Path("careless.py").write_text(
        "import gymnasium as gym\nfrom tests.slipping_envs import Task, slipping\n"
        "class Wide(Task):\n    action_space = gym.spaces.Box(-100, 100, (1,))\n"
        "Slips = slipping(gym.Wrapper, obs='gradient', flags='list', info='none')\n"
        "make = lambda: Slips(Wide(show=lambda number: [1e-6 * number]))"
    )
    doctor = "doctor --data.env careless.make --data.num_envs 2 --data.rollout_steps 16 --steps 32"
    cli(doctor, code=2)
    assert "model.network.action_scale 1" in capsys.readouterr().err
    cli(f"{doctor} --model.network.action_scale 1")


class NeverResets(toy_simulators.BatchedGymEnv):
    def step(self, action):
        self.advance(action)
        return self.groups, self.reward, self.failed, self.timed_out, self.extras


class ResetsLate(toy_simulators.BatchedGymEnv):
    reset, step = toy_simulators.UndeclaredNextStep.reset, toy_simulators.UndeclaredNextStep.step


class OverwritesTheFinalObservation(toy_simulators.BatchedGymEnv):
    def step(self, action):
        return *super().step(action)[:4], {"final_obs": self.groups}


@pytest.mark.parametrize(
    ("env", "level", "text"),
    [
        ("tests.toy_simulators.ManiSkill", "ok", "in the step that ends one"),
        ("tests.toy_simulators.OnlyOnce", "note", "last step before a time-out"),
        ("tests.toy_simulators.RslRl", "note", "last step before a time-out"),
        ("envpool:CartPole-v1", "ok", "is reset when its episode ends"),
        ("tests.toy_simulators.vmas_reach", "ok", "is reset when its episode ends"),
        (f"{__name__}.NeverResets", "problem", "does not reset itself"),
        (f"{__name__}.ResetsLate", "warning", "set data.autoreset to next_step"),
        (f"{__name__}.OverwritesTheFinalObservation", "problem", "equals the next episode's first"),
    ],
)
def test_a_simulators_way_of_resetting_is_checked(capsys, env, level, text):
    toy_simulators.Reach.made.clear()
    found = findings(capsys, f"--data.env {env}", int(level == "problem"))
    assert text in found[level, "resets"]
    assert level in ("problem", "warning") or not bad(found)
