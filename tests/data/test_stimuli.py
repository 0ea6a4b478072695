"""Stimuli against their formulas, as a run sees them."""

import numpy as np
import pytest
import xarray as xr

import ratesim as rs
from ratesim import Hz, ms, mV, second
from ratesim.data import grating, pulse, sinusoid, staircase, step


def seen(stimulus, duration, dt, shape=1, unit="1"):
    cells = rs.Population(shape, f"u : {unit} \n copy = u : {unit}", name="P")
    net = rs.Network(cells, dt=dt)
    return net.run(duration, inputs={"P.u": stimulus}, backend="numpy")["P"]["copy"].squeeze()


def test_step_and_staircase():
    np.testing.assert_array_equal(seen(step(2, 3, baseline=1), 4, 1), [1, 1, 4, 4])
    np.testing.assert_array_equal(seen(step(0, 3), 2, 1), [3, 3])
    stairs = staircase([1 * ms, 0.003 * second], [5, -1])
    np.testing.assert_array_equal(seen(stairs, 5 * ms, 1 * ms), [0, 5, 5, -1, -1])


def test_pulse_edges_fall_on_their_steps_despite_rounding():
    train = seen(pulse(0.1 * ms, 0.2 * ms, period=0.3 * ms, count=30), 10 * ms, 0.1 * ms)
    np.testing.assert_array_equal(train, [0, 1, 1] * 30 + [0] * 10)


def test_units_are_converted():
    stimulus = pulse(0.001 * second, 2 * ms, 0.002 * (1000 * mV).to("V"), baseline=-1 * mV)
    np.testing.assert_allclose(seen(stimulus, 4 * ms, 1 * ms, unit="mV"), [-1, 1, 1, -1])


def test_labelled_arguments_sweep_and_pattern():
    onset = xr.DataArray([1, 2], coords={"onset": [1, 2]})
    pattern = xr.DataArray([1, -2], dims="unit")
    result = seen(pulse(onset, 1, pattern), 4, 1, shape=2)
    np.testing.assert_array_equal(result.sel(unit=1), [[0, -2, 0, 0], [0, 0, -2, 0]])


def test_sinusoid():
    wave = seen(sinusoid(40 * Hz, 50 * ms, 0.5 * ms, 2, baseline=1, phase=0.3), 50 * ms, 0.5 * ms)
    np.testing.assert_allclose(wave, 1 + 2 * np.sin(2 * np.pi * 0.04 * wave.time + 0.3))


def test_grating_has_one_spatial_frequency_at_its_orientation():
    image = grating((20, 20), 4, orientation=np.arctan2(3, 4))
    spectrum = np.abs(np.fft.rfft2(image))
    assert spectrum[-3, 4] == pytest.approx(200)  # up the rows
    assert spectrum.sum() == pytest.approx(200)


def test_grating_drifts_one_wavelength_a_cycle_towards_positive_x():
    movie = grating((2, 8), 8, frequency=125 * Hz, duration=4 * ms, dt=1 * ms)
    frames = seen(movie, 4 * ms, 1 * ms, shape=(2, 8)).values
    np.testing.assert_allclose(frames[3], np.roll(frames[0], 3, axis=1), atol=1e-12)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pulse(10 * ms, 5), "duration needs such a unit"),
        (lambda: pulse(1, 0), "positive"),
        (lambda: pulse(1, 1, period=3), "count"),
        (lambda: step(-1), "before time 0"),
        (lambda: step(1 * mV), "Expected a time"),
        (lambda: step(1, [1, 2]), "Label several values"),
        (lambda: staircase([2, 1], [0, 1]), "increasing"),
        (lambda: sinusoid(10, 100 * ms, 1 * ms), "both with units"),
        (lambda: sinusoid(600 * Hz, 100 * ms, 1 * ms), "smaller dt"),
        (lambda: grating((4, 4), 2, frequency=1), "all of"),
    ],
)
def test_errors_name_the_cause(make, cause):
    with pytest.raises(rs.RatesimError, match=cause):
        make()
