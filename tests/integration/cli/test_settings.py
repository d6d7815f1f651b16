from pathlib import Path

import pytest

from tests.helpers import refusal


def test_later_files_and_options_win_and_mappings_merge(config_of):
    Path("a.yaml").write_text("data: {passes: 1, num_envs: 1, gamma: 0.1, env_kwargs: {a: 1, b: 1}}")
    Path("b.yaml").write_text("data: {num_envs: 2, gamma: 0.2, env_kwargs: {b: '002'}}")
    data = config_of("--data.passes 9 --config a.yaml --config b.yaml --data.gamma=0.3 --data.env_kwargs.c 3e-4")[
        "data"
    ]
    assert (data["passes"], data["num_envs"], data["gamma"]) == (1, 2, 0.3)
    assert data["env_kwargs"] == {"a": 1, "b": "002", "c": 0.0003}
    assert config_of("--config a.yaml --data.env_kwargs {}")["data"]["env_kwargs"] == {}


def test_in_a_file_text_keys_stay_as_typed_and_none_is_null(config_of):
    Path("a.yaml").write_text(
        "run_dir: 2024_01_15\nwandb: {name: 1.10, tags: [007, no]}\ndata.env_kwargs: {a: None, b: 0x10}"
    )
    config = config_of("--config a.yaml")
    assert (config["run_dir"], config["wandb"]["name"], config["wandb"]["tags"]) == (
        "2024_01_15",
        "1.10",
        ["007", "no"],
    )
    assert config["data"]["env_kwargs"] == {"a": None, "b": 16}


def test_an_optimisers_arguments_join_its_class(config_of):
    config = config_of("--model.optimizer torch.optim.SGD --model.optimizer.init_args.momentum 0.9")
    assert config["model"]["optimizer"] == {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.9}}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data.num_env 2", "Did you mean data.num_envs?"),
        ("--model.learn 0.1", "unknown key model.learn"),
        ("--data.num_envs", "--data.num_envs needs a value"),
        ("--data.num_envs 2.5", "data.num_envs must be a whole number, not '2.5'"),
        ("--data.gamma.x 1", "no keys of its own"),
        ("--seed_everything -1", "seed_everything must be a whole number from 0"),
        ("cartpole", "unexpected argument 'cartpole'"),
        ("--config cartpol", "Did you mean cartpole?"),
        ("--data.env no_such_module.Env", "No module named 'no_such_module'"),
        ("--data.env tests.toy_envs.Countr", "no attribute 'Countr'"),
        ("--data.env tests.toy_envs.rank", "gave a int, not a Gymnasium Env"),
        (
            "--data.num_envs 1 --data.rollout_steps 3",
            "data.num_minibatches is 4, but data.num_envs x data.rollout_steps",
        ),
        ("--model.optimizer torch.optim.Adum", "model.optimizer"),
        ("--model.optimizer.init_args 3", "must be a mapping"),
        ("--data.env builtins.dict", "gave a dict"),
        ("--trainer.precision 12", "trainer.precision"),
        ("--trainer.accelerator abacus", "abacus"),
        ("--trainer.callbacks+ NoSuchCallback", "NoSuchCallback"),
        ("--trainer.max_steps 5", "data.total_steps"),
        ("--trainer.strategy ddp_spawn", "use auto or ddp"),
    ],
)
def test_a_bad_option_is_refused_in_a_few_lines(arguments, cause, capsys):
    assert cause in refusal(capsys, arguments)


def test_a_wrapper_can_be_added_to_a_presets(config_of):
    config = config_of("--config pong --data.wrappers+ a.B --data.wrappers+ '{class_path: c.D, init_args: {n: 1e3}}'")
    assert config["data"]["wrappers"][2:] == ["a.B", {"class_path": "c.D", "init_args": {"n": 1000}}]
