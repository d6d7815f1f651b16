import pytest

from lit_ppo.cli.stacking import presets
from lit_ppo.runs.storage.trust import untrusted
from lit_ppo.runs.storage.yaml_files import read_config


@pytest.mark.parametrize("path", sorted(presets().values()), ids=lambda path: path.stem)
def test_no_preset_needs_trust(path):
    config = read_config(path)
    config.get("trainer", {}).pop("logger+", None)  # a shared config leaves its loggers out
    assert list(untrusted(config)) == []
