"""Sums and products of stimuli against those of their samples, and what a step cannot resolve."""

import operator
import pickle

import numpy as np
import pytest
import xarray as xr

import ratesim as rs
from ratesim import Hz, ms, mV, second
from ratesim.data import grating, pulse, sinusoid, staircase, step


def follower(dt=1 * ms, shape=1, unit="1"):
    return rs.Network(rs.Population(shape, f"u : {unit} \n z = u : {unit}", name="P"), dt=dt)


def seen(stimulus, duration=40 * ms, **options):
    run = {"inputs": {"P.u": stimulus}, "backend": "numpy"}
    return follower(**options).run(duration, **run)["P"].z.squeeze().values


def timed(times, values=None, **attrs):
    values = np.sin(np.arange(len(times))) if values is None else values
    return xr.DataArray(values, {"time": ("time", times, attrs)})


FLASH = pulse(10 * ms, 20 * ms, 2)
WAVE = sinusoid(40 * Hz, 25 * ms, 1 * ms, baseline=2)
OTHERS = [
    pulse(0.02 * second, 0.015 * second, 3),
    WAVE,
    staircase([15 * ms, 22 * ms], [1, -1]),
    step(7),
    timed([0, 12, 33]),
    timed([0, 0.012], units="s"),
    timed(np.arange(400) / 10),
    np.float64(3),
]


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("apply", [operator.add, operator.sub, operator.mul, np.maximum])
def test_arithmetic_is_that_of_functions_of_time(apply, other):
    np.testing.assert_allclose(seen(apply(FLASH, other)), apply(seen(FLASH), seen(other)))
    np.testing.assert_allclose(seen(apply(other, WAVE)), apply(seen(other), seen(WAVE)))


def test_results_stay_stimuli():
    total = sum([-FLASH, pickle.loads(pickle.dumps(FLASH)) / WAVE, abs(FLASH).clip(0, 1)])
    total += pulse(2 * ms, 3 * ms)
    flash = seen(FLASH)
    expected = -flash + flash / seen(WAVE) + flash / 2 + seen(pulse(2, 3))
    np.testing.assert_allclose(seen(total), expected)
    np.testing.assert_allclose(seen(pulse(10 * ms, 20 * ms, WAVE)), flash / 2 * seen(WAVE))


def test_amplitudes_keep_their_units():
    volts = pulse(20 * ms, 5 * ms, 0.002 * (1000 * mV).to("V"))
    total = 1 * mV - (3 * mV * FLASH + volts) + FLASH * mV
    expected = 1 - 2 * seen(FLASH) - seen(pulse(20, 5, 2))
    np.testing.assert_allclose(seen(total, unit="mV"), expected)
    np.testing.assert_allclose(seen(volts / mV), seen(pulse(20, 5, 2)))
    with pytest.raises(rs.RatesimError, match="unit"):
        volts + FLASH


def test_patterns_and_batches_combine_by_label():
    level = xr.DataArray([1, 2], {"level": [1, 2]})
    pattern = xr.DataArray([1, -1], dims="unit")
    total = pulse(0, 1, level) + pulse(2, 1, pattern) * level[::-1]
    expected = [[[k, k], [0, 0], [k, -k], [0, 0]] for k in (1, 2)]
    np.testing.assert_array_equal(seen(total, 4, dt=1, shape=2), expected)
    with pytest.raises(rs.RatesimError, match="labels along 'level'"):
        total + level.assign_coords(level=[2, 3])


def test_a_stimulus_is_a_data_array(tmp_path):
    for late in (step(12 * ms), step(0.012 * second)):
        both = WAVE + late.reindex(time=WAVE.time, method="ffill")
        np.testing.assert_allclose(seen(both), seen(WAVE) + seen(late))
    both.to_netcdf(tmp_path / "both.nc")
    np.testing.assert_array_equal(seen(xr.load_dataarray(tmp_path / "both.nc")), seen(both))
    np.testing.assert_allclose(seen(WAVE + np.arange(25))[:25], seen(WAVE)[:25] + np.arange(25))
    rec = follower().run(25 * ms, inputs={"P.u": WAVE}, backend="numpy")
    assert abs(rec["P"].z - WAVE).max() == 0


def test_a_stimulus_with_a_duration_returns_to_its_baseline():
    np.testing.assert_array_equal(seen(WAVE)[25:], 2)
    movie = grating((2, 2), 4, frequency=50 * Hz, duration=5 * ms, dt=1 * ms, baseline=1)
    frames = seen(movie, 8 * ms, shape=(2, 2))
    assert (frames[5:] == 1).all()
    assert (frames[4] != 1).all()


@pytest.mark.parametrize("stimulus", [FLASH, WAVE, OTHERS[2], FLASH * OTHERS[6]])
@pytest.mark.parametrize("steps", [25, 40])
def test_the_module_reads_a_stimulus_as_a_run_does(stimulus, steps):
    z = follower().to_torch()(steps, {"P.u": stimulus}, record=["P.z"])["P.z"]
    np.testing.assert_array_equal(z.squeeze(), seen(stimulus, steps * ms))


def test_training_lasts_as_long_as_its_stimulus():
    cells = rs.Population(1, "z = g * u + v \n u \n v \n g", name="P", trainable=["g"])
    lengths = []

    def loss(outputs):
        lengths.append(outputs["P.z"].shape[1])
        return outputs["P.z"].sum()

    net = rs.Network(cells, dt=1 * ms)
    rs.train(net, [{"P.v": FLASH, "P.u": WAVE}], loss, progress=False)
    assert set(lengths) == {25}
    with pytest.raises(rs.RatesimError, match="steps="):
        rs.train(net, [{"P.u": FLASH}], loss, progress=False)


BRIEF = pulse(5.1 * ms, 0.2 * ms)
FINE = sinusoid(40 * Hz, 40 * ms, 0.1 * ms)


@pytest.mark.parametrize(
    "stimulus",
    [
        BRIEF,
        pulse(0, 0.0002 * second),
        pulse(4.9, 0.2, period=0.4, count=40),
        pulse(5, xr.DataArray([0.5, 5], {"length": [0.5, 5]})),
        FINE + BRIEF,
        FLASH - pulse(10 * ms, 19.8 * ms, 2),
        staircase([0, 5.1, 5.3, 5.5], [0, 1, 2, 1]),
        sinusoid(900 * Hz, 40 * ms, 0.1 * ms),
        timed([0, 5.1, 5.3], [0, 5, 0]),
    ],
)
def test_an_excursion_within_one_step_is_refused(stimulus):
    with pytest.raises(rs.RatesimError, match="dt = 1 ms"):
        seen(stimulus)


def test_samples_and_onsets_may_be_finer_than_the_step():
    noise = timed(np.arange(4000) / 100)
    np.testing.assert_array_equal(seen(noise), noise[::100])
    onsets = pulse(xr.DataArray([4.5, 5], {"onset": [4.5, 5]}) * ms, 3 * ms)
    np.testing.assert_allclose(seen(FINE + onsets)[0], FINE[:400:10] + seen(pulse(5, 3)))


@pytest.mark.parametrize(
    ("times", "dt"),
    [
        (np.arange(0, 2, 0.001), 1 * ms),
        (np.arange(0, 60, 0.001), 1 * ms),
        (np.arange(0, 5, 0.01), 1 * ms),
        (np.arange(0, 2, 0.1), 0.1 * ms),
        ([0, 0.5, 1.5], 0.1 * ms),
        (np.arange(2000), 0.001 * second),
    ],
)
def test_bare_times_in_another_unit_are_refused(times, dt):
    for stimulus in (timed(times), timed(times) + step(10 * dt)):
        with pytest.raises(rs.RatesimError, match=r"no unit.*seconds"):
            seen(stimulus, 2 * second, dt=dt)


def test_a_bare_kick_in_a_long_run_is_in_the_unit_of_dt():
    assert seen(timed([0, 1, 2], [0, 1, 0]), 2 * second).sum() == 1


def test_bare_times_do_not_take_another_unit_than_that_of_dt():
    with pytest.raises(rs.RatesimError, match="no unit"):
        seen(step(1 * second) + step(1))
