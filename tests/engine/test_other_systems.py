"""What Windows does differently, played on any system."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import assert_trees_close, recurrent

import ratesim as rs
from ratesim.storage import files


@pytest.fixture
def path(tmp_path, monkeypatch):
    """An open file cannot be replaced, and there is no fcntl."""
    replace = Path.replace

    def replace_unless_open(self, target):
        if any(Path(file.path) == target for file in psutil.Process().open_files()):
            raise PermissionError("Access is denied")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr(files, "IS_WINDOWS", True)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    return tmp_path / "run.nc"


def test_a_result_that_is_open_does_not_block_its_file(path):
    first = recurrent().run(1, to=path, backend="numpy")
    second = recurrent().run(2, to=path, overwrite=True, backend="numpy")
    assert_trees_close(second, recurrent().run(2, backend="numpy"))
    with pytest.raises(rs.RatesimError, match="was replaced"):
        first["P"].r.load()
    longer = recurrent().run(3, to=path, resume=True, backend="numpy")
    assert_trees_close(longer, recurrent().run(3, backend="numpy"))
    assert list(path.parent.iterdir()) == [path]


def test_a_file_that_another_program_holds_is_kept(path, monkeypatch):
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    path.write_text("mine")
    with path.open(), pytest.raises(rs.RatesimError, match="open in another program"):
        recurrent().save(path, overwrite=True)
    assert path.read_text() == "mine"


def test_the_command_prints_to_a_pipe_without_greek():
    code = "from ratesim import cli; cli.STUDIES['σ'] = '', ''; cli.main(['reproduce', '-h'])"
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"sdpc" in subprocess.check_output([sys.executable, "-c", code], env=env)
