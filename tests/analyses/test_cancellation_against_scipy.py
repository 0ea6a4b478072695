import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ratesim as rs
from ratesim.analyses import cancellation

TARGET, NOISE = xr.DataArray(
    np.random.default_rng(0).normal(size=(2, 20, 5, 3)) * [1, 2, 3] + [5, 0, -2],
    dims=("part", "trial", "time", "unit"),
)
SIGNAL = NOISE - 0.6 * TARGET


def test_share_and_correlation_are_those_of_a_regression():
    found = cancellation(SIGNAL, TARGET)
    for unit in range(3):
        fit = stats.linregress(TARGET.values[..., unit].ravel(), -SIGNAL.values[..., unit].ravel())
        assert found.share[unit] == pytest.approx(fit.slope)
        assert found.correlation[unit] == pytest.approx(fit.rvalue)
    centred = [(x - x.mean("trial")).values.ravel() for x in (TARGET, -SIGNAL)]
    pooled = cancellation(SIGNAL.T, TARGET, over="trial", pool=["unit", "time"])
    fit = stats.linregress(*centred)
    assert [pooled.share, pooled.correlation] == pytest.approx([fit.slope, fit.rvalue])


def test_the_shares_of_sources_add_up():
    sources = xr.concat([SIGNAL, -TARGET - SIGNAL], "source")
    assert cancellation(sources, TARGET, pool="unit").share.sum() == pytest.approx(1)


def test_constants_and_nan_give_no_number():
    constant = xr.full_like(TARGET, 0.1)
    assert cancellation(SIGNAL, constant).to_array().isnull().all()
    silent = cancellation(constant, TARGET)
    assert (silent.share == 0).all()
    assert silent.correlation.isnull().all()
    assert cancellation(SIGNAL.where(SIGNAL.max() > SIGNAL), TARGET, pool="unit").share.isnull()


@pytest.mark.parametrize(
    ("signal", "target", "options", "message"),
    [
        (SIGNAL.values, TARGET, {}, "labelled"),
        (SIGNAL, TARGET, {"pool": "units"}, "no dimension 'units'"),
        (SIGNAL[0, 0], TARGET[0, 0], {}, "2 samples"),
        (SIGNAL[1:], TARGET, {}, "other labels"),
        (SIGNAL.assign_attrs(units="mV"), TARGET.assign_attrs(units="Hz"), {}, "different units"),
    ],
)
def test_bad_input_is_refused(signal, target, options, message):
    with pytest.raises(rs.RatesimError, match=message):
        cancellation(signal, target, **options)
