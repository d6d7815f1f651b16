import os
from pathlib import Path

import pytest
import yaml

from tests.helpers import fit


@pytest.mark.parametrize(
    ("variables", "option", "mode"),
    [
        ({}, "", "offline"),
        ({"WANDB_MODE": "disabled"}, "", "disabled"),
        ({"WANDB_MODE": "disabled"}, "--config offline.yaml", "disabled"),
        ({"WANDB_MODE": "disabled"}, "--wandb.mode offline", "offline"),
        ({"WANDB_SWEEP_ID": "abc"}, "", "online"),
    ],
)
def test_the_mode(variables, option, mode, capsys):
    Path("offline.yaml").write_text("wandb: {mode: offline}")
    os.environ.update(variables)
    with pytest.raises(SystemExit):
        fit(f"{option} --print_config")
    assert yaml.safe_load(capsys.readouterr().out)["wandb"]["mode"] == mode
