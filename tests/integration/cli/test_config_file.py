from pathlib import Path

import pytest

from tests.helpers import refusal

BOMB = "a: &a [1, 1]\n" + "".join(
    f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefghij", "bcdefghijk", strict=True)
)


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
        pytest.param("a: " + "[" * 500, "more than 32 levels", id="deep"),
        pytest.param("a: " + "[" * 900_000, "nest", id="very deep"),
        pytest.param(BOMB, "more than 100,000 values", id="aliases"),
        ("a: &a [*a]", "32 levels"),
    ],
)
def test_a_bad_config_is_refused_naming_file_key_and_cause(text, cause, capsys):
    Path("mine.yaml").write_text(text, "utf-8")
    message = refusal(capsys, "--config mine.yaml")
    assert "mine.yaml" in message and cause in message


LONG = "x" * 900
TEXT_BOMB = f"[&s {'x' * 100_000}, {'*s,' * 20_000}]"
ABSURD_FILES = {
    "aliases of text": (f"data: {{env_kwargs: {{a: {TEXT_BOMB}}}}}", "expands to more than 1,000,000 characters"),
    "aliases as keys": (f"data: {{env_kwargs: {{a: [&k {LONG}, {'{*k : 1},' * 2000}]}}}}", "1,000,000 characters"),
    "merges": (f"data: {{env_kwargs: {{a: [&m {{b: {LONG}}}, {'{<<: *m},' * 2000}]}}}}", "1,000,000 characters"),
    "list of 900 kB": (f"data: {{gamma: [{'1, ' * 300_000}!bad", "the value on line 1 has more"),  # its end is not read
    "list": (f"model: {{network: {{hidden_sizes: [{'1,' * 1001}]}}}}", "has 1,001 items"),
    "list for Lightning": (f"trainer: {{callbacks: [{'a,' * 1001}]}}", "has 1,001 items"),
    "digits": (f"data: {{gamma: {'1' * 900_000}x}}", "data.gamma has 900,001 characters"),
    "null in a path": ('run_dir: "a\\0b"', "cannot be used"),
}


@pytest.mark.parametrize("name", ABSURD_FILES)
def test_an_absurd_config_is_refused_briefly(name, capsys):
    text, cause = ABSURD_FILES[name]
    Path("mine.yaml").write_text(text)
    assert cause in (message := refusal(capsys, "--config mine.yaml")) and len(message) < 600


@pytest.mark.parametrize(
    ("command", "arguments", "cause"),
    [
        ("fit", "--data.env " + "A" * 100_000, "data.env has 100,000 characters"),
        ("fit", "--data.env " + "A" * 9000, "data.env"),
        ("fit", f"--data.env_kwargs.a '{TEXT_BOMB}'", "expands to more"),
        ("fit", f"--trainer.callbacks '{TEXT_BOMB}'", "expands to more"),
        ("fit", f"--data.env_kwargs{'.a' * 3000} 1", "unknown key"),
        ("fit", "--data.wrappers 5", "each item text or a mapping"),
        ("fit", f"--trainer.gradient_clip_val {2**64}", "trainer.gradient_clip_val is too large"),
        ("fit", f"--run_dir {LONG}", "File name too long"),
        ("fit", f"--config {LONG}", "File name too long"),
        ("test", "--ckpt_path ~no-such-user/a.ckpt", "cannot be used"),
        ("export", f"--ckpt_path {LONG}", "File name too long"),
        ("report", LONG, "File name too long"),
        (LONG, "", "Unknown command"),
    ],
    ids=lambda text: text[:20],
)
def test_an_absurd_option_is_refused_briefly(command, arguments, cause, capsys):
    assert cause in (message := refusal(capsys, arguments, command)) and len(message) < 600
