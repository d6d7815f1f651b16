import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from lit_ppo import PPO, BadInput, load_agent
from lit_ppo.runs.storage.checkpoints import read_checkpoint
from lit_ppo.runs.storage.hub_folder import read_hub_folder, write_hub_folder
from lit_ppo.tools.hub import Card, text_files
from tests import toy_envs
from tests.fixtures.make import CHECKPOINTS, behaviour
from tests.helpers import ROOT, TINY, assert_equal, assert_same_run, checkpoint, cli, fit, refusal, rows, train

EXPORT = "--ckpt_path run/checkpoints/last.ckpt --format hub --episodes 3 --output hub"
SHORT = f"{TINY} --data.total_steps 64 --run_dir run"
COUNTER = f"{SHORT} --data.env tests.toy_envs.Counter"


class Own(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 3)


@pytest.mark.parametrize("greedy", [True, False])
def test_the_folder_has_what_the_hub_reads_and_its_commands_repeat_the_score_and_the_run(greedy, capsys):
    fit(f"{SHORT} --seed_everything 4 --wandb.entity private-team --evaluation.deterministic {greedy}")
    cli(f"export {EXPORT}")
    names = {"README.md", "config.json", "config.yaml", "model.safetensors", "replay.mp4"}
    assert {path.name for path in Path("hub").iterdir()} == names
    weights = {name: value for name, value in checkpoint("run")["state_dict"].items() if name.startswith("policy.")}
    assert_equal({name: load_file("hub/model.safetensors")[name] for name in weights}, weights)
    json.loads(Path("hub/config.json").read_text(), parse_constant=pytest.fail)  # CartPole's bounds are infinite
    assert imageio_ffmpeg.count_frames_and_secs("hub/replay.mp4")[0] > 5
    assert not any(b"private-team" in path.read_bytes() for path in Path("hub").iterdir())

    card = ModelCard.load("hub/README.md")
    assert ("3 sampled episodes" not in card.text, load_agent("hub").policy.rules.deterministic) == (greedy, greedy)
    (result,) = card.data.eval_results
    assert (result.dataset_name, result.task_type) == ("CartPole-v1", "reinforcement-learning")
    test, again = re.findall(r"    python -m lit_ppo (.*)", card.text.replace("FOLDER", "hub"))
    capsys.readouterr()
    cli(test)
    score = float(re.search(r"return +mean (\S+)", capsys.readouterr().out)[1])
    assert float(result.metric_value.split()[0]) == pytest.approx(score, rel=1e-4) and "| 64 | 4 |" in card.text
    cli(f"{again} --run_dir again --wandb.mode disabled")
    assert_same_run("run", "again")
    fit(f"{SHORT} --run_dir warm --init_from hub")
    assert "exported policy" in refusal(capsys, "--ckpt_path hub")


@pytest.mark.parametrize(("version", "kind"), CHECKPOINTS)
def test_an_exported_policy_of_any_format_acts_as_it_did(version, kind):
    shutil.copy(path := ROOT / f"tests/fixtures/format{version}_{kind}.ckpt", "old.ckpt")
    cli("export --ckpt_path old.ckpt --format hub --episodes 1 --output hub")
    assert behaviour("hub", kind) == behaviour("old.ckpt", kind)
    assert behaviour("hub", kind) == pytest.approx(json.loads(path.with_suffix(".json").read_text()), abs=1e-3)


def test_a_wrappers_state_goes_along():
    fit(f"{SHORT} --data.wrappers+ gymnasium.wrappers.NormalizeObservation")
    cli(f"export {EXPORT}")
    envs = [gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")) for _ in range(2)]
    for path, env in zip(("hub", "run/checkpoints/last.ckpt"), envs, strict=True):
        load_agent(path, env=env)
    assert envs[0].obs_rms.mean.any() and np.array_equal(envs[0].obs_rms.mean, envs[1].obs_rms.mean)


def test_an_env_that_cannot_render_and_a_custom_encoder_are_said(capsys):
    fit(f"{COUNTER} --model.network.encoder tests.system.tools.test_hub.Own")
    cli(f"export {EXPORT}")
    assert "There is no video" in capsys.readouterr().out and not Path("hub/replay.mp4").exists()
    card = Path("hub/README.md").read_text()
    assert "| 6 [6, 6] |" in card and "trust=True" in card and "replay.mp4" not in card
    with pytest.raises(BadInput, match="trust=True"):
        load_agent("hub")
    assert load_agent("hub", trust=True).act([1.0]) in (0, 1)


def test_a_plain_trainers_checkpoint_takes_its_env_from_an_option(capsys):
    sizes = {"num_envs": 2, "rollout_steps": 8, "total_steps": 16}
    train(PPO(), env=lambda: toy_envs.Counter(), **sizes).save_checkpoint("run/checkpoints/last.ckpt")
    assert "Name it with --data.env" in refusal(capsys, EXPORT, "export")
    cli(f"export {EXPORT} --data.env tests.toy_envs.Counter")
    cli(
        f"{re.search('lit_ppo (fit.*)', Path('hub/README.md').read_text())[1].replace('FOLDER', 'hub')} --run_dir again"
    )
    assert rows("again")[-1]["episode/return"] == 6


def test_names_stay_text_in_the_model_card():
    name = "<img src=x> *a* [b](c) {d}: 'e'\n---\n```\n# f"
    old = read_checkpoint(ROOT / "tests/fixtures/format2_plain.ckpt")
    card = ModelCard(text_files(old, Card(name, f"2 episodes of {name}", [1, 2], False, [name]))["README.md"].decode())
    tokens, shown = MarkdownIt().enable("table").parse(card.text), name.replace("\n", "\\n")
    inline = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in inline} == {"text", "softbreak"} and card.data.eval_results[0].dataset_name == shown
    assert sum(shown in part.content for part in inline) == 3
    assert [token.type for token in tokens if "<img" in token.content and not token.children] == ["code_block"] * 2


def test_any_plain_data_comes_back_as_it_was():
    data = {"a": (1, [2.5, None]), 3: b"\0\xff", "$tensor": "x", "b": {"c": -np.inf}, (1, 2): True}
    shared = torch.arange(6.0).reshape(2, 3)
    tensors = {"a/b": shared.T, "a": {"b": shared}, "flags": torch.tensor([True]), "none": torch.zeros(0)}
    write_hub_folder(Path("hub"), {"data": data, "state_dict": tensors}, {})
    found = read_hub_folder(Path("hub"))
    assert found["data"] == data
    assert_equal(found["state_dict"], tensors)


def test_it_replaces_only_its_own_unedited_files(capsys):
    fit(COUNTER)
    assert "run/config.yaml would be overwritten" in refusal(capsys, f"{EXPORT} --output run", "export")
    assert "must be a folder" in refusal(capsys, f"{EXPORT} --output run/metrics.csv", "export")
    assert "one of onnx, pt2, torchscript, hub" in refusal(capsys, f"{EXPORT} --format zip", "export")
    cli(f"export {EXPORT}")
    cli(f"export {EXPORT} --episodes 4")
    assert "4 greedy episodes" in Path("hub/README.md").read_text()
    Path("hub/README.md").write_text("My own words")
    assert "README.md would be overwritten" in refusal(capsys, EXPORT, "export")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "model.safetensors is damaged"),
        ("config.json", lambda content: content[:-9], "config.json is damaged"),
        ("config.json", lambda content: b'{"model_type": "bert"}', "not written by lit_ppo"),
        ("config.json", lambda content: content.replace(b'"$tensor": "', b'"$tensor": "x'), "hub is damaged"),
        ("config.json", lambda content: re.sub(rb'version": \d+', b'version": 99', content), "format version 99"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(name, change, cause):
    fit(COUNTER)
    cli(f"export {EXPORT}")
    Path("hub", name).write_bytes(change(Path("hub", name).read_bytes()))
    with pytest.raises(BadInput, match=cause):
        load_agent("hub")
