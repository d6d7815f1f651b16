"""However a subclass passes its `**kwargs` on, the inherited keys work, and one that it overrides is never ignored."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml

from lit_ppo import PPO, NetworkConfig, RolloutDataModule
from lit_ppo.cli import main
from tests.helpers import TINY, assert_same_run, checkpoint, rows

SHORT = f"{TINY} --data.total_steps 64 --evaluation.max_steps 5 --evaluation.every_steps 1000"
LAST = "--ckpt_path run/checkpoints/last.ckpt"


class Merged(RolloutDataModule):
    """The manual's."""

    def __init__(self, gravity: float = 10.0, **kwargs):
        super().__init__(**kwargs | {"env": "Pendulum-v1", "env_kwargs": {"g": gravity}})


class Keywords(RolloutDataModule):
    def __init__(self, gravity: float = 10.0, **kwargs):
        super().__init__(env="Pendulum-v1", env_kwargs={"g": gravity}, **kwargs)


class Assigned(RolloutDataModule):
    def __init__(self, gravity: float = 10.0, **kwargs):
        kwargs["env"] = "Pendulum-v1"
        kwargs["env_kwargs"] = kwargs.get("env_kwargs", {}) | {"g": gravity}
        RolloutDataModule.__init__(self, **kwargs)


class Defaults(RolloutDataModule):
    def __init__(self, gravity: float = 10.0, **kwargs):
        kwargs.setdefault("env", "Pendulum-v1")
        kwargs.setdefault("env_kwargs", {"g": gravity})
        kwargs.setdefault("gamma", 0.9)
        super().__init__(**kwargs)


class Mixin:
    pass


class Moon(Mixin, Merged):
    def __init__(self, **kwargs):
        super().__init__(**kwargs | {"gravity": 1.6})


class Wide(PPO):
    def __init__(self, clip: float = 0.3, **kwargs):
        kwargs.setdefault("entropy_coef", 0.01)
        kwargs["network"] = replace(kwargs.get("network", NetworkConfig()), layer_norm=True)
        super().__init__(value_coef=0.25, **kwargs | {"clip_range": clip})


class Fixed(RolloutDataModule):
    """Its keyword has the parent's default, so nothing tells that it is fixed."""

    made = 0

    def __init__(self, **kwargs):
        Fixed.made += 1
        super().__init__(env="CartPole-v1", **kwargs)


class Doubled(RolloutDataModule):
    def __init__(self, **kwargs):
        super().__init__(**kwargs | {"gae_lambda": kwargs["gae_lambda"] ** 2})


@dataclass
class Planet:
    gravity: float = 10.0


class OnAPlanet(RolloutDataModule):
    def __init__(self, planet: Planet | None = None, **kwargs):
        super().__init__(env="Pendulum-v1", env_kwargs={"g": planet.gravity}, **kwargs)


class Late(PPO):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.target_kl = 0.5


def script(cls, arguments, code=0):
    classes = {"model_class" if issubclass(cls, PPO) else "datamodule_class": cls}
    assert main(shlex.split(arguments), **classes) == code


def saved(folder):
    return checkpoint(folder)["datamodule_hyper_parameters"]


@pytest.mark.parametrize("cls", [Merged, Keywords, Assigned, Defaults])
def test_a_datamodule_fits_resumes_and_tests(cls, capsys):
    script(cls, f"fit {SHORT} --data.gravity 5 --run_dir whole")
    script(cls, f"fit {SHORT} --data.gravity 5 --run_dir run --trainer.max_epochs 1")
    script(cls, f"fit {LAST} --trainer.max_epochs -1")
    assert_same_run("whole", "run")
    assert [row["env_steps"] for row in rows("run")] == [32, 64]
    assert (saved("run")["env"], saved("run")["env_kwargs"]) == ("Pendulum-v1", {"g": 5})
    assert "env" not in yaml.safe_load(Path("run/config.yaml").read_text())["data"]

    script(cls, f"fit {SHORT} --data.gravity 5 --run_dir again --trainer.max_epochs 1")
    script(cls, f"fit {SHORT} --data.gravity 5 --run_dir again")
    assert_same_run("whole", "again")

    script(cls, f"test {LAST} --episodes 1")
    script(cls, "fit --config run/config.yaml --data.gravity 6 --run_dir other")
    assert saved("other")["env_kwargs"] == {"g": 6}
    said = capsys.readouterr().out
    assert "episodes of Pendulum-v1" in said and "itself" not in said


def test_a_model_fits_resumes_and_tests():
    options = f"fit {SHORT} --model.clip 0.1 --model.learning_rate 0.01"
    script(Wide, f"{options} --run_dir whole")
    script(Wide, f"{options} --run_dir run --trainer.max_epochs 1")
    script(Wide, f"fit {LAST} --trainer.max_epochs -1")
    script(Wide, f"test {LAST} --episodes 1")
    plain = "--model.clip_range 0.1 --model.entropy_coef 0.01 --model.value_coef 0.25 --model.network.layer_norm true"
    script(PPO, f"fit {SHORT} {plain} --model.learning_rate 0.01 --run_dir plain")
    assert_same_run("whole", "run")
    assert_same_run("plain", "run")


@pytest.mark.parametrize(
    ("cls", "key"), [(Merged, "data.gravity"), (Keywords, "data.gamma"), (Defaults, "data.gamma"), (Wide, "model.clip")]
)
def test_a_sweep_varies_its_keys(cls, key):
    script(cls, f"sweep {SHORT} --grid {key}=0.5,0.9 --seeds 1 --output out")
    section, name = key.split(".")
    configs = [yaml.safe_load(path.read_text()) for path in Path("out").glob("*/1/config.yaml")]
    assert sorted(config[section][name] for config in configs) == [0.5, 0.9]


@pytest.mark.parametrize(
    ("cls", "key", "value"),
    [
        (Merged, "data.env", "CartPole-v1"),
        (Merged, "data.env_kwargs.max_episode_steps", 7),
        (Keywords, "data.env", "Acrobot-v1"),
        (Assigned, "data.env", "Acrobot-v1"),
        (Assigned, "data.env_kwargs.g", 3),
        (Moon, "data.gravity", 3),
        (Moon, "data.env", "Acrobot-v1"),
        (Wide, "model.clip_range", 0.2),
        (Wide, "model.value_coef", 1),
        (Wide, "model.network.layer_norm", False),
    ],
)
def test_a_key_that_it_overrides_is_refused(cls, key, value, capsys):
    Path("mine.yaml").write_text(f"{key}: {value}")
    script(cls, f"fit {SHORT} --config mine.yaml", code=2)
    assert f"mine.yaml: {cls.__name__} sets {key} itself" in capsys.readouterr().err


def test_a_presets_key_that_it_overrides_is_named_and_not_recorded(capsys):
    script(Moon, f"fit --config acrobot {SHORT} --run_dir run")
    assert "Moon sets data.env itself" in capsys.readouterr().out
    assert saved("run")["env_kwargs"] == {"g": 1.6} and "Acrobot" not in Path("run/config.yaml").read_text()


def test_a_number_that_it_replaces_afterwards_is_named(capsys):
    script(Late, f"fit {SHORT} --model.target_kl 0.1")
    assert "model.target_kl from 0.1 to 0.5" in capsys.readouterr().out


def test_its_default_gives_way_to_an_option_and_counts_on_a_rerun(capsys):
    script(Defaults, f"fit {SHORT} --run_dir default")
    script(Defaults, f"fit {SHORT} --run_dir given --data.gamma 0.995")
    assert (saved("default")["gamma"], saved("given")["gamma"]) == (0.9, 0.995)
    script(Defaults, f"fit {SHORT} --run_dir default --data.gamma 0.995", code=2)
    assert "data.gamma: 0.9 -> 0.995" in capsys.readouterr().err
    script(Defaults, f"fit {SHORT} --run_dir given --data.total_steps 96")
    assert saved("given")["gamma"] == 0.995


def test_an_option_with_the_parents_default_is_kept_on_a_resume():
    options = f"fit {SHORT} --data.gamma 0.995"
    script(Defaults, f"{options} --run_dir whole")
    script(Defaults, f"{options} --run_dir run --trainer.max_epochs 1")
    script(Defaults, f"fit {LAST} --trainer.max_epochs -1")
    assert_same_run("whole", "run")


def test_it_is_constructed_once_and_resumes_with_a_keyword_that_has_the_parents_default():
    Fixed.made = 0
    script(Fixed, f"fit {SHORT} --run_dir run --trainer.max_epochs 1")
    assert Fixed.made == 1
    script(Fixed, f"fit {LAST} --trainer.max_epochs -1")
    script(Fixed, f"test {LAST} --episodes 1")
    script(Fixed, "fit --config run/config.yaml --run_dir other")
    assert_same_run("other", "run")


def test_a_presets_value_that_it_changes_is_passed_again_on_a_resume(capsys):
    script(Doubled, f"fit {SHORT}", code=2)
    assert "data.gae_lambda" in capsys.readouterr().err
    options = f"fit --config acrobot {SHORT}"
    script(Doubled, f"{options} --run_dir whole")
    script(Doubled, f"{options} --run_dir run --trainer.max_epochs 1")
    script(Doubled, f"fit {LAST} --trainer.max_epochs -1")
    assert_same_run("whole", "run")
    assert "gae_lambda" not in Path("run/config.yaml").read_text()


def test_a_search_leaves_out_the_keys_that_it_sets(capsys):
    pytest.importorskip("optuna")
    script(Wide, f"tune {SHORT} --trials 1 --finalists 1 --fresh_seeds 1 --output out")
    header = Path("out/trials.csv").read_text().splitlines()[0]
    assert "model.learning_rate" in header and "model.clip_range" not in header


def test_a_section_of_its_own_is_a_dataclass_in_every_command():
    script(OnAPlanet, f"fit {SHORT} --data.planet.gravity 4 --run_dir run")
    script(OnAPlanet, f"test {LAST} --episodes 1")
    assert saved("run")["env_kwargs"] == {"g": 4}


def test_its_printed_config_repeats_it(capsys):
    with pytest.raises(SystemExit):
        script(Defaults, f"fit {SHORT} --print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    script(Defaults, "fit --config printed.yaml --run_dir run")
    assert (saved("run")["env"], saved("run")["gamma"]) == ("Pendulum-v1", 0.9)
