"""Each feature trains on the compiled loops, as it does eagerly, and nothing is traced in steady state."""

import re

import pytest

from tests.compiled import assert_close_runs, fit_without_cpp, needs_a_compiler
from tests.forks import on_ranks
from tests.helpers import TINY, fit
from tests.system.cli.test_resume import ATTENTION, CREW, SCENES, STAIRS

pytestmark = needs_a_compiler

PENDULUM = "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 9"
REPLAY = "--data.replay '{min_size: 1, batch_size: 8, updates: 2, admit: all}'"
SCHEDULES = (
    "--model.anneal_clip true --model.schedules '{entropy_coef: {end: 0.1}, max_grad_norm: {end: 0.1}, "
    "learning_rate: {class_path: adaptive_kl, init_args: {target: 1e-5}}}'"
)
CHUNKS = "--model.network.memory_size 4 --data.chunk_length 2"
# The graphs other than the values': one for acting or the rollout, and one for each team, kind of batch and shape.
FEATURES = {
    "schedules": (f"{STAIRS} {SCHEDULES} --model.value_clip 0.2 --model.network.head squashed", 2),
    "target_kl and uneven minibatches": ("--model.target_kl 1e-5 --data.passes 4 --data.num_minibatches 3", 3),
    "ewma and a cost limit": (
        "--data.env tests.toy_envs.Picky --config overlays/ewma --model.lagrangian.cost_limit 3",
        2,
    ),
    "lstm, signals and a frozen part": (
        f"{STAIRS} --config overlays/lstm {CHUNKS} --model.network.head gsde --model.freeze critic.memory "
        f"--model.signals '{{rnd: rnd, count: count}}'",
        2,
    ),
    "attention on sets": (f"{ATTENTION} {SCENES} --model.network.shared true --data.chunk_length 2", 2),
    "self-imitation of whole episodes": (f"{PENDULUM} {REPLAY} --data.whole_episodes true", 3),
    "teams": (f"{CREW} --data.multi_agent.method mappo", 4),
    "teams in turn": ("--data.env tests.toy_teams.Mixed --data.multi_agent.method happo", 6),
    "the examples' network": (
        f"{PENDULUM} --config overlays/gru {CHUNKS} --model.network.body examples.own_body.MixtureOfExperts "
        "--model.network.value_head examples.own_critic.Quantiles "
        "--model.network.head examples.own_head.GaussianMixture",
        2,
    ),
    "the examples' terms": (
        f"{PENDULUM} --model.signals.curiosity examples.own_signal.Curiosity --model.extra_losses.magnet {{}} "
        "--model.extra_losses.smooth examples.extra_loss.Smoothness --model.estimator examples.own_estimator.VTrace",
        2,
    ),
    "no critic, staggered, AdamW": (
        f"{STAIRS} --model.network.value_head none --data.rollout_source staggered "
        "--model.optimizer '{class_path: AdamW, init_args: {weight_decay: 1}}'",
        2,
    ),
    "bins and muon": (f"{PENDULUM} {SCHEDULES} --model.network.head bins --model.optimizer muon", 2),
    "much on two ranks": (
        f"{STAIRS} {SCHEDULES} {REPLAY} --config overlays/ewma --config overlays/gru {CHUNKS} --trainer.devices 2 "
        "--data.total_steps 256",
        3,
    ),
    "teams on two ranks": (
        "--data.env tests.toy_teams.Mixed --model.target_kl 1e-5 --trainer.devices 2 --data.total_steps 256",
        4,
    ),
}


@pytest.mark.parametrize(("options", "graphs"), FEATURES.values(), ids=FEATURES)
def test_a_feature_is_compiled_once_and_agrees_with_eager(options, graphs, capsys):
    options = f"{TINY} --data.total_steps 128 --evaluation.episodes 0 {options}"
    for start, arguments in ((fit, "--run_dir eager"), (fit_without_cpp, "--run_dir compiled --model.compile true")):
        if "devices 2" in options:
            on_ranks(2, start, f"{options} {arguments}")
        else:
            start(f"{options} {arguments}")
    said = "".join(capsys.readouterr())
    assert re.findall(".*eagerly.*", said) == []
    assert said.count("Compiling") - len(set(re.findall("Compiling the values.*", said))) == graphs
    assert_close_runs("compiled", "eager")
