"""The Wong-Wang regions and their BOLD signal, against a loop, SciPy and neurolib's traces."""

from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp

import ratesim as rs
from ratesim import Hz, models, ms, second

NEUROLIB = dict(np.load(Path(__file__).with_name("neurolib_traces.npz")))


def test_regions_against_neurolib():
    net = models.wong_wang(NEUROLIB["w"], NEUROLIB["lags"] * ms, noise=0)
    net["I"].tau = 100 * ms  # neurolib 0.6.2 reads tau_inh from tau_exc
    rec = net.run(310 * ms, record=["E.S"], every=10 * ms, backend="numpy")
    np.testing.assert_allclose(rec["E"].S[1:], NEUROLIB["S"], atol=1e-12)


def test_regions_with_delays():
    rng = np.random.default_rng(0)
    w, lags = rng.uniform(size=(3, 3)) * (1 - np.eye(3)), rng.integers(1, 9, (3, 3))
    rec = models.wong_wang(w, lags * ms, noise=0).run(300 * ms, backend="numpy")

    def rate(x, d):
        return x / (1 - np.exp(-d * x))

    E, I = np.zeros((2, 301, 3))
    for k in range(300):
        far = (w * E[np.maximum(k - lags, 0), np.arange(3)]).sum(axis=1)
        excited = rate(0.31 * (0.382 + 0.15 * (1.4 * E[k] + 0.6 * far) - I[k]) - 0.125, 160)
        inhibited = rate(0.615 * (0.7 * 0.382 + 0.15 * E[k] - I[k]) - 0.177, 87)
        E[k + 1] = E[k] - E[k] / 100 + (1 - E[k]) * 0.641 * excited
        I[k + 1] = I[k] - I[k] / 10 + inhibited
    np.testing.assert_allclose(rec["E"].S, E[:-1], atol=1e-12)
    np.testing.assert_allclose(rec["I_to_E"].inh, -I[:-1], atol=1e-12)


def test_the_haemodynamic_response():
    cell = rs.Population(1, "r = exp(-t / second) * Hz : Hz", name="E")
    net = rs.Network(cell, *models.bold(cell, "r", gain=0.5 / Hz), dt=50 * ms, method="rk4")
    signal = net.run(20 * second, backend="numpy")["bold"].bold

    def balloon(t, state):
        s, f, v, q = state
        extracted = f * (1 - 0.66 ** (1 / f)) / 0.34
        return [
            0.5 * np.exp(-t) - 0.65 * s - 0.41 * (f - 1), s,
            (f - v ** (1 / 0.32)) / 0.98, (extracted - q * v ** (1 / 0.32 - 1)) / 0.98,
        ]  # fmt: skip

    times = signal.time.values / 1000
    v, q = solve_ivp(balloon, (0, 20), [0, 1, 1, 1], t_eval=times, rtol=1e-10, atol=1e-12).y[2:]
    expected = 0.02 * (2.38 * (1 - q) + 2 * (1 - q / v) + 0.48 * (1 - v))
    np.testing.assert_allclose(signal.values.ravel(), expected, atol=1e-7)
    # neurolib's steps of 0.1 ms are of first order.
    np.testing.assert_allclose(signal[20::20, 0], NEUROLIB["bold"][:-1], atol=2e-6)
    assert expected.max() > 0.005
