"""Results are put together without xarray's checks, and must be what its constructors give."""

import pickle

import numpy as np
import pytest
import xarray as xr
from support import recurrent, sweep

from ratesim.running import trees

STACKED = (sweep("a", [1, 2]) * sweep("b", [3.0, 4.0])).stack(level=("a", "b"))
NAMED = xr.DataArray([1.0, 2.0], {"level": ["low", "high"], "dose": ("level", [1, 5])}, "level")


@pytest.mark.parametrize("drive", [NAMED, STACKED])
def test_a_recording_and_its_elements(drive, monkeypatch):
    def run():
        return recurrent().run(0.3, inputs={"P.drive": drive}, trials=2, backend="numpy")

    rec, place = run(), {"level": 1, "trial": 0}
    element = trees.element(rec.to_dict(), place)
    monkeypatch.setattr(trees, "_can_skip_checks", lambda: False)
    expected = run()
    for found in (rec, rec.copy(deep=True), pickle.loads(pickle.dumps(rec))):
        xr.testing.assert_identical(found, expected)
        assert repr(found) == repr(expected)
    xr.testing.assert_identical(element, expected.isel(place))
    element["P"].r.attrs["units"], element["P"]["extra"] = "mV", np.float64(1)
    element["final/P"].attrs.clear()
    xr.testing.assert_identical(rec, expected)
