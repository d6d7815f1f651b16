import pytest


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("data.total_steps", "1e6", 1_000_000),
        ("data.total_steps", "2.5e5", 250_000),
        ("data.total_steps", "1_000.0", 1000),
        ("model.target_kl", "None", None),
        ("model.anneal", "False", False),
        ("model.network.hidden_sizes", "32,16", [32, 16]),
        ("model.network.hidden_sizes", "[]", []),
        ("model.network.log_std_init", "-1", -1.0),
        ("model.network.memory", "LSTM", "lstm"),
        ("model.network.memory", "none", None),
        ("data.chunk_length", "Auto", "auto"),
        ("data.chunk_length", "1e1", 10),
        ("data.wrappers", "a.B,c.D", ["a.B", "c.D"]),
        ("data.wrappers", "'[{class_path: a.B, n: 1e3, x: 3e-4}]'", [{"class_path": "a.B", "n": 1000, "x": 0.0003}]),
        ("wandb.mode", "DISABLED", "disabled"),
        ("wandb.name", "007", "007"),
        ("wandb.tags", "007,1.10", ["007", "1.10"]),
        ("trainer.max_epochs", "1e2", 100),
        ("trainer.max_time", "01:00:00:00", "01:00:00:00"),
        ("trainer.devices", "2", 2),
    ],
)
def test_options_as_people_type_them(key, typed, value, config_of):
    found = config_of(f"--{key} {typed}")
    for name in key.split("."):
        found = found[name]
    assert repr(found) == repr(value)
