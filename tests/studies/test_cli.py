import subprocess
import sys

import pytest

from ratesim import cli


def test_help_lists_the_studies_without_importing_them():
    command = [sys.executable, "-X", "importtime", "-m", "ratesim", "reproduce", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in cli.STUDIES)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "matplotlib", "numba", "ratesim.analyses"}


@pytest.mark.parametrize("study", cli.STUDIES)
def test_each_study_has_help(study, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["reproduce", study, "--help"])
    assert stop.value.code == 0
    assert "--out DIR" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "file"], "'file' is a file"),
        (["--out", "file/below"], "Cannot write"),
        (["--out", "out", "--data", "nowhere"], "'nowhere' is not a folder"),
        (["--out", "out", "--full", "--data", "."], "train-images-idx3-ubyte.gz"),
        (["--out", "out", "--epochs", "0"], "epochs must be at least 1"),
        (["--out", "out", "--pretrained", "--seed", "3"], "not trained again"),
    ],
)
def test_an_error_is_one_clean_message(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert cli.main(["reproduce", "emergent-pc", *options]) == 1
    printed = capsys.readouterr()
    assert printed.err.startswith("ratesim: error: ")
    assert message in printed.err
    assert not printed.out
    assert (tmp_path / "file").read_text() == "mine"
