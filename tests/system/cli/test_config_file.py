from pathlib import Path

from tests.helpers import TINY, assert_same_run, checkpoint, fit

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
}


def test_a_config_as_people_save_it_gives_the_same_run():
    configs = {}
    for name, content in {"clean": CLEAN.encode(), **AS_SAVED}.items():
        Path(f"{name}.yaml").write_bytes(content)
        fit(f"{TINY} --config '{name}.yaml' --run_dir '{name}' --evaluation.max_steps 5")
        assert_same_run("clean", name)
        configs[name] = repr(checkpoint(name)["run"]["config"] | {"run_dir": None})
    assert configs == dict.fromkeys(configs, configs["clean"])


def test_a_memory_in_capitals_gives_the_same_run():
    for name, cell in {"clean": "lstm", "saved": "LSTM"}.items():
        Path(f"{name}.yaml").write_text(f"model:\n  network:\n    memory: {cell}\n    memory_size: 4\n")
        fit(f"{TINY} --config {name}.yaml --run_dir {name} --data.total_steps 32")
    assert_same_run("clean", "saved")
    assert checkpoint("saved")["run"]["config"]["model"]["network"]["memory"] == "lstm"
