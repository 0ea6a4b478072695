"""The GPU benchmark at tiny sizes on the CPU, so that its first real run meets no typo."""

import runpy
from pathlib import Path

import pytest
import torch

from ratesim.backends.torch.arrays import TorchArrays

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_every_contestant_gives_the_right_answer(monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(TorchArrays, "is_accelerated", True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # which takes minutes
    monkeypatch.setattr(TorchArrays, "fuses_by_default", True)
    monkeypatch.setattr("gpu_peers.find_spec", lambda _: None)
    status = runpy.run_path(str(FOLDER / "gpu.py"))["main"](["--device", "cpu", "--tiny"])
    printed = capsys.readouterr()
    assert status == 0, printed
    assert (printed.out.count(" right "), printed.out.count("triton")) == (27, 6)
