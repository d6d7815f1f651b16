import os
from pathlib import Path

import pytest

from lit_ppo.runs.storage.files import write_output
from lit_ppo.support.errors import BadInput


def files():
    return {path.name: path.read_text() for path in Path().iterdir()}


def test_only_what_was_written_and_never_edited_is_replaced_without_a_copy():
    path = Path("a.tex")
    path.write_text("mine")
    write_output(path, b"first")
    write_output(path, b"second")
    assert files() == {"a.tex": "second", "a.kept-1.tex": "mine"}
    path.write_text("second, edited")
    write_output(path, b"third")
    assert files() == {"a.tex": "third", "a.kept-1.tex": "mine", "a.kept-2.tex": "second, edited"}


def test_without_a_cache_nothing_is_lost():
    os.environ["XDG_CACHE_HOME"] = os.devnull
    for content in (b"first", b"second"):
        write_output(Path("a.tex"), content)
    assert files() == {"a.tex": "second", "a.kept-1.tex": "first"}


def test_a_link_keeps_its_target_and_a_folder_is_refused():
    Path("thesis").write_text("mine")
    Path("a.tex").symlink_to("thesis")
    write_output(Path("a.tex"), b"new")
    assert Path("thesis").read_text() == "mine"
    with pytest.raises(BadInput, match="is a folder"):
        write_output(Path.cwd(), b"new")
