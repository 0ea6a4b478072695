"""The column against its six equations in their usual form, in seconds, millivolts and hertz."""

import numpy as np
import pytest

from ratesim import analyses, models, ms

A, B, a, b, C, P = 3.25, 22.0, 100.0, 50.0, 135.0, 220.0


def rate(v):
    return 5 / (1 + np.exp(0.56 * (6 - v)))


def slope(y):
    return np.array(
        [
            *y[3:],
            A * a * rate(y[1] - y[2]) - 2 * a * y[3] - a**2 * y[0],
            A * a * (P + 0.8 * C * rate(C * y[0])) - 2 * a * y[4] - a**2 * y[1],
            B * b * 0.25 * C * rate(0.25 * C * y[0]) - 2 * b * y[5] - b**2 * y[2],
        ]
    )


@pytest.fixture(scope="module")
def loop():
    states, h = [np.zeros(6)], 0.0005
    for _ in range(999):
        y = states[-1]
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        states.append(y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3)))
    return np.transpose(states)


def test_the_potential_and_the_split_are_those_of_the_loop(loop, backend):
    rec = models.jansen_rit().run(500 * ms, backend=backend).isel(unit=0)
    np.testing.assert_allclose(rec["pyramidal"].v, loop[1] - loop[2], atol=1e-9)
    excitation, inhibition = rec["excitatory_to_pyramidal"], rec["inhibitory_to_pyramidal"]
    np.testing.assert_allclose(excitation.exc, 0.8 * C * rate(C * loop[0]))
    np.testing.assert_allclose(inhibition.inh, -0.25 * C * rate(0.25 * C * loop[0]))
    assert not excitation.inh.any()
    assert not inhibition.exc.any()


def test_the_drive_is_the_potential_that_each_source_would_hold(loop):
    drives = analyses.drive(models.jansen_rit().run(500 * ms), "pyramidal").isel(unit=0)
    assert drives.net.units == "mV"
    expected = {
        "excitatory_to_pyramidal": A / a * 0.8 * C * rate(C * loop[0]),
        "inhibitory_to_pyramidal": -B / b * 0.25 * C * rate(0.25 * C * loop[0]),
        "drive": A / a * P,
    }
    for source, values in expected.items():
        np.testing.assert_allclose(drives.net.sel(source=source), values)


def test_the_rhythm_is_alpha():
    v = models.jansen_rit().run(6000 * ms, every=1 * ms)["pyramidal"].v.values[2000:, 0]
    assert 8 <= np.fft.rfftfreq(len(v), 1e-3)[abs(np.fft.rfft(v - v.mean())).argmax()] <= 12
