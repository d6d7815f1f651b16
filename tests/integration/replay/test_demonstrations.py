"""`test --record` and `data.demonstrations`, with Minari's own reader and writer on the other side."""

import os
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from gymnasium.vector import AutoresetMode
from minari.data_collector import EpisodeBuffer
from pytorch_lightning import Callback

from lit_ppo import PPO, BadInput, ReplayBatch
from lit_ppo.envs.spaces.padded_spaces import count_words
from lit_ppo.networks.heads import GaussianHead
from tests import toy_envs
from tests.helpers import TINY, Spy, assert_same_run, cli, fit, refusal, rows, train

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*is not set")
SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 16}
ONLY_DEMONSTRATIONS = {"min_size": 10_000, "updates": 2, "batch_size": 64}
RECORD = "test --ckpt_path teacher/checkpoints/last.ckpt --record demos"


@pytest.fixture(autouse=True)
def local_datasets(isolated, tmp_path_factory):
    os.environ["MINARI_DATASETS_PATH"] = str(tmp_path_factory.mktemp("datasets"))


def episode(observations, actions, rewards, truncated=False, infos=None):
    last = np.arange(len(rewards)) == len(rewards) - 1
    ends = {"terminations": last & (not truncated), "truncations": last & truncated}
    observations = np.array(observations, np.float32)[:, None]
    return EpisodeBuffer(observations=observations, actions=np.array(actions), rewards=rewards, infos=infos, **ends)


def dataset(*episodes, env=toy_envs.Counter, **spaces):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space} | spaces
    minari.create_dataset_from_buffers("toy/demos-v0", list(episodes), **spaces)
    return "toy/demos-v0"


def test_a_datasets_text_is_counted_as_the_envs_is():
    seen, lines = Dict(goal=Text(999), x=Discrete(2)), ["left", "right", "left"]
    ends = {"terminations": [False, True], "truncations": [False, False]}
    shown = EpisodeBuffer(observations={"goal": lines, "x": [0, 1, 0]}, actions=[0, 1], rewards=[0, 1], **ends)
    spaces = {"observation_space": Dict(goal=Text(5), x=Discrete(2)), "action_space": Discrete(2)}
    name = dataset(shown, observation_space=seen, action_space=Discrete(2))
    data = train(env=toy_envs.Drifting, env_kwargs=spaces, demonstrations=name, **SMALL).datamodule
    counts = data.collector.plugins["demonstrations"].rows["step"].obs["goal/@words"]
    assert counts.tolist() == [count_words(line, 256).tolist() for line in lines]


def replayed(spy):
    return [batch for batch in spy.batches[-1] if isinstance(batch, ReplayBatch)]


def record(options, test_options=""):
    fit(f"{TINY} --data.total_steps 32 --evaluation.episodes 0 --run_dir teacher {options}")
    cli(f"{RECORD} --episodes 3 --deterministic false {test_options}")
    return minari.MinariDataset("demos/data")


def test_recorded_episodes_play_back_in_the_env_that_minari_makes_again():
    recorded = record("--data.env CartPole-v1 --data.env_kwargs.max_episode_steps 17")
    env, seeds = (
        recorded.recover_environment(),
        [own["seed"] for own in recorded.storage.get_episode_metadata(range(3))],
    )
    assert recorded.spec.dataset_id == "demos-v0" and len(set(seeds)) == len(recorded) == 3
    for data, seed in zip(recorded, seeds, strict=True):
        first = env.reset(seed=seed)[0]
        obs, *rest, _ = zip(*map(env.step, data.actions), strict=True)
        np.testing.assert_array_equal(data.observations, [first, *obs])
        np.testing.assert_array_equal([data.rewards, data.terminations, data.truncations], rest)
        assert data.terminations[-1] or len(data) == 17


def test_an_env_that_was_registered_with_a_class_is_recorded(monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", toy_envs.Counter))
    assert record("--data.env Mine-v0").total_steps == 9


def counters(num_envs, mode):
    return toy_envs.vector(AutoresetMode[mode], num_envs)


@pytest.mark.parametrize("mode", [own.name for own in AutoresetMode])
@pytest.mark.parametrize("steps", [2, 3])
def test_an_episode_is_recorded_with_its_final_observation_and_a_cut_one_as_truncated(mode, steps):
    for data in record(f"--data.env {__name__}.counters --data.env_kwargs.mode {mode}", f"--max_steps {steps}"):
        assert data.observations[:, 0].tolist() == list(range(steps + 1)) and data.rewards.tolist() == [1, 2, 3][:steps]
        assert (data.terminations[-1], data.truncations[-1]) == (steps == 3, steps == 2)


class Wordy(toy_envs.Picky):
    def __init__(self, source):
        seen = Dict(pair=Tuple([Text(3), Discrete(3)]), wide=Box(-1, 1, (2,), np.float64), words=Text(3))
        super().__init__(source, seen, Dict(a=MultiDiscrete([3, 4]), b=Box(2, 5, (2, 1)), c=Discrete(3, start=-1)))


@pytest.mark.parametrize(("source", "memory"), [("method", "lstm"), ("observation", "null")])
def test_what_was_recorded_is_imitated_under_its_masks_and_a_resume_is_exact(source, memory):
    env = f"--data.env {__name__}.Wordy --data.env_kwargs.source {source} --model.network.memory {memory}"
    for data in record(env):
        assert data.infos["action_mask"][np.arange(7), 7 + data.actions["c"] + 1].all()
        assert not data.infos["action_mask"].all()
    replay = " ".join(f"--data.replay.{key} {value}" for key, value in ONLY_DEMONSTRATIONS.items())
    options = f"{TINY} {env} --data.total_steps 96 --data.demonstrations demos {replay}"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir run --trainer.max_epochs 1")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("whole", "run")
    assert rows("run")[0]["sil/valid_samples"] > 0


class LinearCritic(Callback):
    def on_fit_start(self, trainer, module):
        module.policy.value_head.weight.data.fill_(2.0)


def test_returns_are_discounted_and_bootstrap_only_after_a_truncation():
    name = dataset(episode([0, 1, 2, 3], [0, 1, 0], [1, 2, 3]), episode([4, 5, 6], [1, 1], [4, 0], truncated=True))
    model = PPO(0, normalize_observations=False, normalize_values=False, network={"hidden_sizes": []})
    data = {"env": toy_envs.Counter, "gamma": 0.5, "demonstrations": name, "replay": ONLY_DEMONSTRATIONS}
    train(model, LinearCritic(), spy := Spy(), **data, **SMALL)
    first, _ = replayed(spy)
    columns = (first.step.obs["obs"], first.action["action"], first.returns)
    steps = set(zip(*(own.flatten().tolist() for own in columns), strict=True))
    assert steps == {(0, 0, 2.75), (1, 1, 3.5), (2, 0, 3), (4, 1, 4 + 12 / 4), (5, 1, 12 / 2)}  # V(6) is 12
    assert first.scale == 4


def test_a_chunk_starts_from_the_memory_that_the_present_policy_has_there():
    paths = [[0, 1, 2, 3, 4, 5], [10, 11, 12]]
    name = dataset(*(episode(path, [0] * (len(path) - 1), [1] * (len(path) - 1)) for path in paths))
    model = PPO(0, normalize_observations=False, normalize_values=False, network={"memory": "lstm"})
    data = {"env": toy_envs.Counter, "chunk_length": 2, "demonstrations": name, "replay": ONLY_DEMONSTRATIONS}
    train(model, spy := Spy(), **data, **SMALL)
    agent, expected = model.agent(), {}
    for path in paths:
        agent.reset()
        for obs in path[:-1]:
            expected[obs] = agent.value([obs])
            agent.act([obs])
    for batch in replayed(spy):
        active, seen = batch.step.active, batch.step.obs["obs"][batch.step.active].flatten().tolist()
        assert active.shape == (2, 32) and set(seen) == expected.keys()
        assert model.policy(batch.step, batch.memory).value[active].tolist() == pytest.approx(
            [expected[obs] for obs in seen], abs=1e-5
        )


@pytest.mark.parametrize("head", ["gaussian", "beta", "squashed", "gsde"])
def test_demonstrations_teach_each_head_real_valued_actions_in_the_envs_units(head):
    name = dataset(
        episode([-1, 1], np.float32([[130]]), [50]), episode([1, 1], np.float32([[170]]), [50]), env=toy_envs.Aim
    )
    model = PPO(0.01, normalize_observations=False, network={"head": head}, sil={"value_coef": 0})
    replay = ONLY_DEMONSTRATIONS | {"updates": 150}
    model.ppo_loss = lambda batch: 0 * PPO.ppo_loss(model, batch)
    train(model, env=toy_envs.Aim, demonstrations=name, replay=replay, **SMALL)
    assert [model.agent().act([x])[0] for x in (-1.0, 1.0)] == pytest.approx([130, 170], abs=4)


def test_poor_demonstrations_are_dropped_once_the_agent_does_better():
    name = dataset(episode([0, 1], [0], [1.0]))
    data = {"env": toy_envs.PaysByTable, "env_kwargs": {"table": [1.0, 3.0]}, "replay": ONLY_DEMONSTRATIONS}
    model = PPO(0.003, anneal=False, normalize_values=False, network={"layer_norm": False})
    sizes = {"rollout_steps": 48, "total_steps": 40 * 96, "passes": 4}
    train(model, spy := Spy(), demonstrations=name, **data, **SMALL | sizes)
    assert spy.rows[0]["sil/valid_samples"] > 0 and spy.rows[-1]["sil/valid_samples"] == 0
    assert model.agent().act([0.0]) == 1


@pytest.mark.parametrize(
    ("reward", "options", "words"), [(0.0, "", "earned a reward"), (1.0, "--data.replay.updates 0", "does nothing")]
)
def test_they_are_refused_if_none_could_be_imitated(reward, options, words, capsys):
    name = dataset(episode([0, 1], [0], [reward]))
    assert words in refusal(capsys, f"{TINY} --data.env tests.toy_envs.Counter --data.demonstrations {name} {options}")


def rewrite(name, **columns):
    """Replace columns of the dataset's one episode, as another tool might have written them."""
    with h5py.File(Path(os.environ["MINARI_DATASETS_PATH"], name, "data", "main_data.hdf5"), "a") as file:
        for column, values in columns.items():
            del file["episode_0"][column]
            file["episode_0"][column] = values


def test_rewards_and_flags_may_have_axes_of_size_1():
    rewrite(name := dataset(episode([0, 1, 2], [0, 1], [1.0, 2.0])), rewards=[[1], [2]], terminations=[[0.0, 1.0]])
    data = train(env=toy_envs.Counter, demonstrations=name, gamma=0.5, **SMALL).datamodule
    assert data.collector.plugins["demonstrations"].largest_return.value == 1 + 0.5 * 2


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"rewards": np.ones((2, 3))}, "one number for each step in its rewards, but they are float64 of shape (2, 3)"),
        ({"terminations": [True]}, "one number for each step in its terminations"),
        ({"observations": np.ones((2, 1), np.float32)}, "episode 0 has 2 rewards, so it needs 3 observations"),
    ],
)
def test_an_odd_column_is_named_with_its_shape(columns, words, capsys):
    rewrite(name := dataset(episode([0, 1, 2], [0, 1], [1.0, 2.0])), **columns)
    assert words in refusal(capsys, f"{TINY} --data.env tests.toy_envs.Counter --data.demonstrations {name}")


@pytest.mark.parametrize("metadata", ["null", "[]", '{"data_format": 3}'])
def test_damaged_metadata_is_refused(metadata, capsys):
    name = dataset(episode([0, 1], [0], [1.0]))
    Path(os.environ["MINARI_DATASETS_PATH"], name, "data", "metadata.json").write_text(metadata)
    assert "cannot be read as a Minari dataset" in refusal(capsys, f"{TINY} --data.demonstrations {name}")


GOOD = episode([0, 1], [0], [1.0])


@pytest.mark.parametrize(
    ("data", "spaces", "cause"),
    [
        (GOOD, {"action_space": Discrete(3)}, "action 'action' is Discrete(3), but that of data.env is Discrete(2)"),
        (GOOD, {"observation_space": Box(0, 1, (1,))}, "observation 'obs' is Box(0.0, 1.0, (1,), float32), but"),
        (GOOD, {"observation_space": Dict(a=Box(0, 1))}, "has the entries a, but that of data.env has obs"),
        (episode([0, 1], [2], [1.0]), {}, "at step 0 of episode 0, 'action' is 2"),
        (episode([np.nan, 1], [0], [1.0]), {}, "'obs' holds NaN"),
        (episode([0], [0], [1.0]), {}, "'obs'"),
        (episode([0, 1], [0], [1.0], infos={"action_mask": np.int8([[0, 1], [1, 1]])}), {}, "mask forbids"),
        (None, {}, "has no steps"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused_naming_the_difference(data, spaces, cause, capsys):
    name = dataset(*filter(None, [data]), **spaces)
    assert cause in refusal(capsys, f"--data.env tests.toy_envs.Counter --data.demonstrations {name}")


def test_a_missing_or_damaged_dataset_and_several_agents_are_refused(capsys):
    assert "neither a folder nor a dataset" in refusal(capsys, "--data.demonstrations nowhere-v0")
    assert "cannot be read as a Minari dataset" in refusal(capsys, "--data.demonstrations .")
    name = dataset(GOOD)
    assert "one agent" in refusal(capsys, f"--data.env tests.toy_teams.Crew --data.demonstrations {name}")
    Path(os.environ["MINARI_DATASETS_PATH"], name, "data/main_data.hdf5").write_text("damaged")
    assert "cannot be read" in refusal(capsys, f"--data.env tests.toy_envs.Counter --data.demonstrations {name}")


class Halving(GaussianHead):
    def to_env(self, sample):
        return super().to_env(sample / 2)


def test_a_head_that_cannot_undo_its_own_actions_is_refused():
    name = dataset(episode([1, 1], np.float32([[170]]), [1]), env=toy_envs.Aim)
    with pytest.raises(BadInput, match="Halving to define a from_env"):
        train(PPO(network={"head": Halving}), env=toy_envs.Aim, demonstrations=name, **SMALL)


def test_recording_overwrites_nothing_and_a_failed_one_leaves_no_dataset(capsys):
    record("--data.env tests.toy_envs.Counter")
    assert "would overwrite demos" in refusal(capsys, RECORD.removeprefix("test"), "test")
    faulty = "--data.env tests.toy_envs.Faulty --data.env_kwargs '{field: reward, at: 20}' --data.num_envs 1"
    cli(f"{RECORD}-2 {faulty}", code=1)
    assert not any(Path("demos-2").iterdir())
