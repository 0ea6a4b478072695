import numpy as np
import pytest
import scipy.stats
from support import sweep

import ratesim as rs


def noisy(equations, size=4, name="P", dt=0.01, **options):
    return rs.Network(rs.Population(size, equations, name=name, params={"k": 1}), dt=dt, **options)


@pytest.mark.parametrize(("method", "growth"), [("euler", 0), ("heun", 0.5)])
def test_euler_is_ito_and_heun_is_stratonovich(method, growth, backend):
    network = noisy("dx/dt = x * xi \n dB/dt = xi", 200, dt=0.001, method=method)
    final = network.run(1, inputs={"P.x": 1}, record=[], backend=backend)["final/P"]
    assert np.mean(np.log(final.x) - final.B + 0.5) == pytest.approx(growth, abs=0.01)


def test_equal_suffixes_share_a_draw_and_all_else_is_independent(backend):
    text = "a = xi \n b = xi \n c = xi_other \n d = xi : 1 (shared) \n e = randn() \n u = rand()"
    rec = noisy(text, 2, dt=1).run(2000, trials=2, backend=backend)["P"]
    np.testing.assert_array_equal(rec.a, rec.b)
    assert rec.d.dims == ("trial", "time")
    series = [
        rec.a[0, :, 0],
        rec.a[0, :, 1],
        rec.a[1, :, 0],
        np.roll(rec.a[0, :, 0], 1),
        rec.c[0, :, 0],
        rec.d[0],
        rec.e[0, :, 0],
    ]
    assert np.abs(np.corrcoef(series) - np.eye(7)).max() < 4 / np.sqrt(2000)
    assert scipy.stats.kstest(rec.u.values.ravel(), "uniform").pvalue > 0.001


def test_draws_depend_only_on_seed_name_suffix_trial_step_and_unit(backend):
    def draws(network, **options):
        return network.run(0.2, backend=backend, **options)["P"].a

    base = noisy("a = k * xi", seed=5)
    reference = base.run(0.2, trials=3, backend="numpy")["P"].a
    np.testing.assert_array_equal(draws(base), reference[0])
    np.testing.assert_array_equal(draws(base, trials=[2])[0], reference[2])
    np.testing.assert_array_equal(draws(noisy("a = k * xi"), seed=5, every=0.03), reference[0, ::3])
    np.testing.assert_array_equal(
        draws(base, trials=3, inputs={"P.k": sweep("k", [1, 2])})[1], 2 * reference
    )
    larger = rs.Population(9, "b = xi_b \n a = xi", name="P")
    crowded = rs.Network(rs.Population(3, "a = xi", name="Q"), larger, dt=0.01, seed=5)
    np.testing.assert_array_equal(draws(crowded)[:, :4], reference[0])
    assert not np.isin(crowded.run(0.2, backend=backend)["Q"].a, reference).any()
    assert not np.isin(draws(base, seed=6), reference).any()


@pytest.mark.parametrize("method", ["rk4", "exponential_euler"])
def test_other_methods_refuse_noise(method):
    with pytest.raises(rs.RatesimError, match=r"(?s)dx/dt = xi.*'euler'.*'heun'"):
        noisy("dx/dt = xi", method=method)


def test_threads_change_no_draw(monkeypatch):
    network = rs.Network(rs.Population(700, "a = xi", name="P"), dt=1)
    draws = []
    for threads in (1, 3):
        monkeypatch.setattr(rs.backends, "available_threads", lambda count=threads: count)
        draws.append(network.run(400, trials=2, backend="numpy")["P"].a)
    np.testing.assert_array_equal(*draws)
