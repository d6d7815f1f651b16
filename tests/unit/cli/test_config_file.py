from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.cli.stacking import find_config
from lit_ppo.runs.storage.yaml_files import parse_yaml, read_config, to_yaml
from lit_ppo.support.errors import BadInput
from tests.helpers import ROOT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "utf-32"])
def test_a_file_that_cannot_be_decoded_is_refused(encoding):
    Path("mine.yaml").write_bytes("data: {}  # caf\xe9\n".encode(encoding))
    with pytest.raises(BadInput, match=r"^mine.yaml is not a text file in UTF-8.* Save it as UTF-8\.$"):
        read_config(Path("mine.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_and_the_line_of_an_error_are_read_in_each_encoding(encoding):
    Path("mine.yaml").write_bytes("name: caf\xe9\r\n".encode(encoding))
    assert read_config(Path("mine.yaml")) == {"name": "caf\xe9"}
    Path("mine.yaml").write_bytes("a: 1\r\nb: c: caf\xe9".encode(encoding))
    with pytest.raises(BadInput, match=r"mine.yaml, line 2 \(b: c: caf\xe9\)"):
        read_config(Path("mine.yaml"))


def test_presets_are_found_by_name_unless_a_file_has_it():
    assert find_config("overlays/ddp") == ROOT / "configs/overlays/ddp.yaml"
    Path("cartpole").touch()
    assert find_config("cartpole") == Path("cartpole")


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("0123456789eE.-+_: xno", max_size=6)
)


@given(st.lists(SCALARS, max_size=20))
def test_what_is_written_reads_back_the_same(values):
    assert repr(parse_yaml(to_yaml(values), "test")) == repr(values)
