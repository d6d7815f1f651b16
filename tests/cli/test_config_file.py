from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.cli.config_file import find_config, parse_yaml, to_yaml
from tests.helpers import ROOT, TINY, assert_same_run, checkpoint, fit, refusal

CLEAN = """\
data:
  env: Pendulum-v1
  env_kwargs:
    max_episode_steps: 1000000
    g: 0.0003
  total_steps: 100
model:
  learning_rate: 0.0003
  network:
    activation: relu
"""
AS_SAVED = {
    "exponents": CLEAN.replace("0.0003", "3e-4").replace("1000000", "1e6").replace("100\n", "1e2\n").encode(),
    "underscores": CLEAN.replace("1000000", "1_000_000").replace("100\n", "0100\n").encode(),
    "quoted": CLEAN.replace("rate: 0.0003", "rate: '3e-4'").replace("100\n", '"100"\n').encode(),
    "capitals": CLEAN.replace("relu", "ReLU").encode(),
    "dotted": CLEAN.replace("  network:\n    activation", "model.network.activation").encode(),
    "empty section": (CLEAN + "wandb:\n").encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "ansi": ("# caf\xe9\n" + CLEAN).encode("cp1252"),
}
BOMB = "a: &a [1, 1]\n" + "".join(
    f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefghij", "bcdefghijk", strict=True)
)


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_config_as_people_save_it_gives_the_same_run(form):
    Path("clean.yaml").write_text(CLEAN)
    Path("saved.yaml").write_bytes(AS_SAVED[form])
    for name in ("clean", "saved"):
        fit(f"{TINY} --config {name}.yaml --run_dir {name} --evaluation.max_steps 5")
    assert_same_run("clean", "saved")
    clean, saved = (repr(checkpoint(name)["run"]["config"] | {"run_dir": None}) for name in ("clean", "saved"))
    assert clean == saved


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data:\n  gama: 0.9", "unknown key data.gama. Did you mean data.gamma?"),
        ("model:\n  gamma: 0.9", "Did you mean data.gamma?"),
        ("modle:\n  anneal: true", "Did you mean model?"),
        ("data:\n  env: CartPol-v1", "Did you mean CartPole-v1?"),
        ("data:\n  env: CartPol-v1", "data.env 'CartPol-v1' cannot be made"),
        ("data:\n  env_kwargs: {gravity: 3}", "'gravity'"),
        ("data:\n  gamma: 0.9\n  passes: 1\n  gamma: 0.8", "data.gamma is repeated, on lines 2 and 4"),
        ("data:\n  gamma: 0.9\ndata.gamma: 0.8", "data.gamma is repeated"),
        ("data:\n\tgamma: 0.9", "line 2 (gamma: 0.9): YAML does not allow a tab"),
        ("data:\n\xa0\xa0gamma: 0.9", "non-breaking space"),
        ("seed_everything:\xa03\ndata:", "non-breaking space"),
        ("data:\n  gamma: 1.5", "data.gamma must be a number from 0 to 1, not 1.5"),
        ("data:\n  gamma: 0,9", "data.gamma must be a number, not '0,9'"),
        ("data:\n  gamma: .nan", "data.gamma must be a number"),
        ("data:\n  gamma:", "data.gamma must be a number, not empty"),
        ("data:\n  gamma:0.9", "data must hold `key: value` lines"),
        ("data:\n  num_envs: true", "data.num_envs must be a whole number"),
        ("data:\n  num_envs: 1e9", "data.num_envs must be a whole number from 1 to 65,536"),
        ("data:\n  rollout_steps: 1e12", "GiB a rollout"),
        ("model:\n  network:\n    activation: swish", "must be one of tanh, relu"),
        ("model:\n  network:\n    hidden_sizes: [1e6, 1e6]", "the limit is"),
        ("data: !!python/object/apply:os.getcwd []", "line 1"),
        ("data: [1, 2", "line 1"),
        ("- a list", "must hold `key: value` lines"),
        ("# nothing", "is empty"),
        ("\x01\x02", "not a text file"),
        pytest.param("#" * 1_000_001, "larger than the 1,000,000 bytes", id="large"),
        pytest.param("a: " + "[" * 5000, "more than 32 levels", id="deep"),
        pytest.param(BOMB, "more than 100,000 values", id="aliases"),
        ("a: &a [*a]", "32 levels"),
    ],
)
def test_a_bad_config_is_refused_naming_file_key_and_cause(text, cause, capsys):
    Path("mine.yaml").write_text(text, "utf-8")
    message = refusal(capsys, "--config mine.yaml")
    assert "mine.yaml" in message and cause in message


def test_presets_are_found_by_name_unless_a_file_has_it():
    assert find_config("overlays/ddp") == find_config("configs/overlays/ddp.yaml") == ROOT / "configs/overlays/ddp.yaml"
    Path("cartpole").touch()
    assert find_config("cartpole") == Path("cartpole")


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("0123456789eE.-+_: xno", max_size=6)
)


@given(st.lists(SCALARS, max_size=20))
def test_what_is_written_reads_back_the_same(values):
    assert repr(parse_yaml(to_yaml(values), "test")) == repr(values)


def test_a_memory_in_capitals_gives_the_same_run():
    for name, cell in {"clean": "lstm", "saved": "LSTM"}.items():
        Path(f"{name}.yaml").write_text(f"model:\n  network:\n    memory: {cell}\n    memory_size: 4\n")
        fit(f"{TINY} --config {name}.yaml --run_dir {name} --data.total_steps 32")
    assert_same_run("clean", "saved")
    assert checkpoint("saved")["run"]["config"]["model"]["network"]["memory"] == "lstm"
