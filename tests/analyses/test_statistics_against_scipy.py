"""The labelled statistics agree with SciPy's, and their intervals cover as often as they claim."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from ratesim import analyses
from ratesim.errors import RatesimError


def samples(seed, trials=12, scale=1.0, columns=3):
    values = scale * np.random.default_rng(seed).normal(size=(trials, columns))
    coords = {"trial": np.arange(trials), "time": np.arange(columns)}
    return xr.DataArray(values, coords=coords, attrs={"units": "Hz"})


def test_mean_interval():
    x = samples(0)
    result = analyses.mean_interval(x, confidence=0.9)
    expected = stats.ttest_1samp(x.values, 0).confidence_interval(0.9)
    np.testing.assert_allclose([result.low, result.high], expected)
    np.testing.assert_allclose(result["sem"], stats.sem(x.values))
    assert result.low.units == "Hz"


@pytest.mark.parametrize("seed", range(3))
def test_welch_and_paired_tests(seed):
    a, b, c = samples(seed), samples(seed + 10, trials=7, scale=4), samples(seed + 20)
    for result, expected in [
        (analyses.welch_test(a, b.T), stats.ttest_ind(a.values, b.values, equal_var=False)),
        (analyses.paired_test(a, c.T), stats.ttest_rel(a.values, c.values)),
    ]:
        np.testing.assert_allclose(result.t, expected.statistic)
        np.testing.assert_allclose(result.p, expected.pvalue)
        np.testing.assert_allclose(result.df, expected.df)
        np.testing.assert_allclose([result.low, result.high], expected.confidence_interval())
        assert "units" not in result.p.attrs


def test_equal_conditions_do_not_differ_and_nan_is_not_dropped():
    x = samples(0)
    assert (analyses.paired_test(x, x).p == 1).all()
    x[0, 0] = np.nan
    assert analyses.welch_test(x, samples(1)).p.isnull().values.tolist() == [True, False, False]
    assert analyses.mean_interval(x)["mean"].isnull().values.tolist() == [True, False, False]


def test_bootstrap_of_a_median():
    x = samples(3, trials=30)
    result = analyses.bootstrap_interval(x, statistic=np.median, resamples=500, seed=4)
    expected = stats.bootstrap(
        (x.values[:, 1],), np.median, n_resamples=500, method="percentile", rng=4
    )
    np.testing.assert_allclose([result.low[1], result.high[1]], expected.confidence_interval)
    np.testing.assert_allclose(result.estimate, np.median(x.values, axis=0))


def test_bootstrap_interval_covers_the_true_mean():
    result = analyses.bootstrap_interval(samples(5, trials=60, columns=400), resamples=400)
    assert 0.9 < ((result.low < 0) & (result.high > 0)).mean() < 0.98


def test_errors_name_the_cause():
    x = samples(0)
    with pytest.raises(RatesimError, match="Did you mean 'trial'"):
        analyses.mean_interval(x, "trials")
    with pytest.raises(RatesimError, match="at least 2"):
        analyses.mean_interval(x[:1])
    with pytest.raises(RatesimError, match="same labels"):
        analyses.paired_test(x, x[:-1])
    with pytest.raises(RatesimError, match=r"such as 0\.95"):
        analyses.mean_interval(x, confidence=95)
