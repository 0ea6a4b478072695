"""A file that 0.1.0 began ends with the numbers that 0.1.0 gave."""

import shutil

import numpy as np
import pytest
from engine.released_runs import CALLS, FOLDER, SWEPT, run, sweep, warmed

import ratesim as rs


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "begun")


def call_of(name):
    return warmed(method="euler") if name == "warmed" else CALLS[name]()


def assert_is_released(r, name):
    with np.load(FOLDER / "whole.npz") as whole:
        np.testing.assert_allclose(r, whole[name], atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", CALLS)
def test_a_run_resumes_again_and_again(name, folder):
    for steps in (6, 11):
        run(call_of(name), steps, to=folder / f"{name}.nc", resume=True).close()
    with run(call_of(name), 14, to=folder / f"{name}.nc", resume=True) as rec:
        assert_is_released(rec["P"].r, name)
        assert not np.allclose(rec["P"].r, run(CALLS[name](), 14)["P"].r)


@pytest.mark.parametrize("name", SWEPT)
def test_a_sweep_resumes_and_is_read_again(name, folder):
    for _ in range(2):
        assert_is_released(sweep(call_of(name), folder / f"{name}_sweep.nc"), name)


def test_a_warm_up_under_another_method_is_told_how_to_go_on(folder):
    with pytest.raises(rs.RatesimError, match="method='euler'"):
        run(warmed(), 14, to=folder / "warmed.nc", resume=True)
    with pytest.raises(rs.RatesimError, match="method='euler'") as caught:
        sweep(warmed(), folder / "warmed_sweep.nc")
    assert "overwrite" not in str(caught.value)
