import pytest
import torch

from tests.helpers import TINY, assert_equal, checkpoint, fit, rows

FROM = "--init_from old/checkpoints/last.ckpt"
CREW = "--data.env tests.toy_teams.Mixed --config overlays/gru"


@pytest.mark.parametrize("options", ["--data.normalize_rewards true", CREW])
def test_weights_and_statistics_carry_over_and_nothing_else_does(options):
    fit(f"{TINY} {options} --run_dir old --trainer.max_epochs 3")
    limited = "--config overlays/lagrangian --config overlays/ewma --model.learning_rate 0"
    fit(f"{TINY} {options} {FROM} {limited} --run_dir new --seed_everything 1 --trainer.max_epochs 1")
    old, new = checkpoint("old"), checkpoint("new")
    weights = [name for name in old["state_dict"] if name.endswith(("weight", "bias"))]
    assert_equal(*([own["state_dict"][name] for name in weights] for own in (old, new)))
    name = next(name for name in old["state_dict"] if "inputs" in name and name.endswith("normalizer._extra_state"))
    assert torch.all(new["state_dict"][name][0] > old["state_dict"][name][0])  # the count goes on
    assert [row["env_steps"] for row in rows("new")] == [32] and new["run"]["id"] != old["run"]["id"]
    assert new["optimizer_states"][0]["state"][0]["step"] == 4
    assert rows("new")[0]["ppo/clip_fraction"] == 0  # the proximal policy starts from them too
