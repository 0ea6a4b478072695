"""A function of one recording, taken over a batch at once, against a call for each element."""

import numpy as np
import pytest
import xarray as xr
from support import recurrent, sweep

from ratesim.running.at_once import at_once

DIMS = "level", "trial"
TARGET = xr.DataArray(np.arange(5.0), dims="unit")
LEVELS = sweep("level", [1.0, 2.0, -3.0])
SEEN, RNG = [], np.random.default_rng(0)


@pytest.fixture(scope="module")
def batch():
    drives = LEVELS * xr.DataArray(RNG.normal(size=(2, 5)), dims=("trial", "unit"))
    tree = recurrent().run(1, inputs={"P.drive": drives}, backend="numpy").copy(deep=True)
    tree["P"].I[0, 0, 3, 1] = np.nan
    return tree


def late(rec, start=0.5):
    return rec["P"].r.sel(time=slice(start, None))


@pytest.mark.parametrize(
    "function",
    [
        lambda rec: rec["P"].r.mean(),
        lambda rec: rec["P"].I.mean(),
        lambda rec: rec["P"].I.sum("time", skipna=False),
        lambda rec: late(rec).std(["time"], ddof=1),
        lambda rec: rec["P/r"].isel(time=-1) / abs(rec.P.r).max(),
        lambda rec: np.sqrt(((rec["final/P"].r - TARGET) ** 2).sum()),
        lambda rec: (1 - rec["P"].r > 0.9).any("unit").idxmax("time"),
        lambda rec: rec["P"].r.where(rec["P"].r > 0).median(),
        lambda rec: rec["P"].r.isel(unit=[0, 3]).diff("time").cumsum(),
        lambda rec: sum(rec[name].exc.var() for name in ("P_to_P",)),
        lambda rec: {"peak": late(rec).max("time"), "area": late(rec).integrate("time")},
    ],
)
def test_each_element_gets_its_own_result(function, batch):
    whole = at_once(function, batch, DIMS)
    for level, trial in np.ndindex(3, 2):
        place = {"level": level, "trial": trial}
        found, expected = whole, function(batch.isel(place))
        if not isinstance(expected, dict):
            found, expected = {"": found}, {"": expected}
        for name, array in expected.items():
            xr.testing.assert_allclose(found[name].isel(place), array, rtol=1e-14)


@pytest.mark.parametrize(
    "function",
    [
        lambda rec: float(rec["P"].r.mean()),
        lambda rec: rec["P"].r.values.mean(),
        lambda rec: rec["P"].r[0].mean(),
        lambda rec: rec["P"].r.mean(axis=0),
        lambda rec: rec["P"].r.mean("trial"),
        lambda rec: rec["P"].r.sel(level=1.0),
        lambda rec: rec["P"].r.mean() * LEVELS,
        lambda rec: rec["P"].r * [1, 2, 3, 4, 5],
        lambda rec: rec["P"].r.where(rec["P"].r > 0, drop=True),
        lambda rec: rec["P"].r.min() if rec["P"].r.mean() > 0 else rec["P"].r.max(),
        lambda rec: rec["P"].r.mean() / rec["P"].r.size,
        lambda rec: np.mean(rec["P"].r),
        lambda rec: rec["P"].r.mean() + RNG.normal(),
        lambda rec: rec["P"].r.mean() + np.random.default_rng().normal(),
        lambda rec: SEEN.append(1) or rec["P"].r.mean(),
        lambda rec: print("point") or rec["P"].r.mean(),
        lambda rec: rec["Q"].r.mean(),
    ],
)
def test_what_could_tell_the_difference_is_left_to_single_calls(function, batch, capsys):
    assert at_once(function, batch, DIMS) is None
    assert not SEEN
    assert not capsys.readouterr().out
