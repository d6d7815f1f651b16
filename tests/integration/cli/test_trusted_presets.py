import pytest

from lit_ppo.cli.config_file import presets
from lit_ppo.runs.storage.trust import untrusted
from lit_ppo.runs.storage.yaml_files import read_config


@pytest.mark.parametrize("path", sorted(presets().rglob("*.yaml")), ids=lambda path: path.stem)
def test_no_preset_needs_trust(path):
    assert list(untrusted(read_config(path))) == []
