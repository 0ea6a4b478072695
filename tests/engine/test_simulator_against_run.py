"""Stepping by hand gives what one run gives, to the bit."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from engine.random_networks import random_network
from support import CELL, assert_trees_close, driven, recurrent, sweep

import ratesim as rs
from ratesim import Hz, ms, mV


@pytest.mark.parametrize("seed", range(4))
def test_any_way_of_stepping_is_one_run(seed, backend):
    network, options = random_network(seed)
    whole = network.run(1.2, backend=backend, **options)
    sim = network.simulator(backend=backend, **options)
    for n in (1, 3, 0, 1, np.int64(2), 5):
        now = round(sim.t * 10)
        for name in ("r", "out", "I", "drive"):  # reading changes nothing
            np.testing.assert_array_equal(sim[f"P0.{name}"], whole["P0"][name].isel(time=now))
        np.testing.assert_array_equal(sim["S0.exc"], whole["S0"].exc.isel(time=now))
        sim.step(n)
    sim["P0.out"]
    assert_trees_close(sim.recording(), whole)
    assert sim.recording().attrs == whole.attrs


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_closed_loop_is_a_run_with_the_inputs_that_it_wrote(backend, dtype):
    cell = CELL.replace("/ tau", "/ tau + 0.1 * xi", 1) + "\n echo = prev(drive)"
    net = recurrent(cell=cell, delay=0.3)
    options = {"trials": 2, "record": ["P", "P_to_P"], "backend": backend, "dtype": dtype}
    sim, written = net.simulator(**options, every=0.3), []
    for _ in range(40):
        sim["P.drive"] = -2 * sim["P.r"]
        written.append(sim["P.drive"])
        sim.step()
    drive = xr.DataArray(np.array(written), dims=("time", "trial", "unit"))
    expected = net.run(4, inputs={"P.drive": drive}, every=0.3, **options)
    assert_trees_close(sim.recording(), expected)


def test_a_closed_loop_against_numpy():
    net = recurrent()
    sim, r, w = net.simulator(), net["P"].r.copy(), net["P_to_P"].w
    for _ in range(2500):  # through several windows
        sim["P.drive"] = 1 - 3 * sim["P.r"]
        sim.step()
        r = r + 0.1 * (-r + np.tanh(w @ r + 1 - 3 * r))
    np.testing.assert_allclose(sim["P.r"], r, rtol=1e-12)
    assert set(sim.recording().children) == {"final"}


def test_a_recording_is_gone_on_from_both_ways():
    net = recurrent(cell=CELL.replace("/ tau", "/ tau + xi", 1), delay=0.2)
    sim = net.simulator(start=net.run(0.5), record=["P.r"])
    sim.step(3)
    part = sim.recording()
    sim.step(2000)
    assert sim.t == pytest.approx(200.8)
    assert part["P"].r.sizes["time"] == 3
    assert_trees_close(net.run(200, start=part)["final"], sim.recording()["final"])


@pytest.mark.parametrize("key", ["P.r", "P.drive", "P_to_P.w"])
def test_a_write_is_what_inputs_do_at_that_time(key, backend):
    net = recurrent(delay=0.3, w=scipy.sparse.csr_array(np.eye(5)[::-1]))
    value = 0.4 * np.eye(5)[::-1] if key.endswith("w") else np.linspace(-1, 1, 5)
    for steps in (0, 4):  # before the first step, the delayed past follows from it too
        sim = net.simulator(backend=backend)
        sim.step(steps)
        sim[key] = value
        np.testing.assert_array_equal(sim[key], value)
        sim.step(6)
        start = net.run(steps / 10, backend=backend) if steps else None
        expected = net.run(0.6, inputs={key: value}, start=start, backend=backend)
        assert_trees_close(sim.recording()["final"], expected["final"])


def test_a_learning_rule_of_ones_own():
    net = recurrent()
    sim, r, w = net.simulator(), net["P"].r.copy(), net["P_to_P"].w.copy()
    for _ in range(20):
        sim["P_to_P.w"] += 0.01 * np.outer(sim["P.r"], sim["P.r"])
        sim.step()
        w += 0.01 * np.outer(r, r)
        r = r + 0.1 * (-r + np.tanh(w @ r + net["P"].drive))
    np.testing.assert_allclose(sim["P.r"], r, rtol=1e-12)
    np.testing.assert_array_equal(net["P_to_P"].w, recurrent()["P_to_P"].w)


def test_the_memory_of_a_map_can_be_written(backend):
    sim = rs.Network(rs.Population(1, "x = 2 * prev(x)", name="P"), dt=1).simulator(backend=backend)
    for value in (3, 5):
        sim["P.x"] = value
        assert sim["P.x"] == 2 * value
        sim.step()
        assert sim["P.x"] == 4 * value


def test_units_labels_and_batches():
    cell = "dv/dt = (drive - v) / tau : mV \n drive : mV"
    cells = rs.Population(2, cell, name="P", params={"tau": 10 * ms}, coords={"unit": ["a", "b"]})
    net = rs.Network(cells, dt=1 * ms)
    sim = net.simulator(inputs={"P.v": sweep("v0", [0.0, 1, 2]) * mV}, record=["P"])
    by_label = xr.DataArray([2, 1], {"unit": ["b", "a"]})
    for value in ([1, 2], np.array([0.001, 0.002]) * (1000 * mV).to("V"), by_label, [[1, 2]]):
        sim["P.drive"] = value
        np.testing.assert_allclose(sim["P.drive"], [[1, 2]] * 3)
    sim.step(2)
    sim["P.tau"] = 0.005 * rs.second
    sim.step()
    assert sim.t == 3 * ms
    assert sim.recording()["P"].tau.isel(v0=0, unit=0).values.tolist() == [10, 10, 5]
    for value, cause in [(1 * Hz, "mV"), ([1, 2, 3], "shape"), (sweep("new", [1, 2]), "batch")]:
        with pytest.raises(rs.RatesimError, match=cause):
            sim["P.drive"] = value


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("P.J", 1, "lost"),
        ("P.rr", 1, "Did you mean 'r'"),
        ("S_to_P.exc", 1, "not set"),
        ("S_to_P.w", -np.eye(2), "Dale"),
        ("P.g", -1.0, "Dale"),
        ("P.g", "one", "numbers"),
    ],
)
def test_a_refused_write_changes_nothing(key, value, cause):
    net = driven("dr/dt = -r + g * J", params={"g": 1.0}, sign="excitatory")
    sim = net.simulator(backend="numpy")
    sim["P.g"] = 1.0
    sim.step(2)
    with pytest.raises(rs.RatesimError, match=cause):
        sim[key] = value
    sim.step(3)
    np.testing.assert_array_equal(sim["P.r"], net.run(0.05, backend="numpy")["final/P"].r)


def test_a_write_may_not_make_a_recorded_split_wrong():
    sim = driven("dr/dt = -r + g * J", params={"g": 1.0}).simulator(record=["S_to_P"])
    sim["P.g"] = -1.0  # nothing is recorded yet, so the split follows
    sim.step()
    sim["P.g"] = -2.0
    with pytest.raises(rs.RatesimError, match="effect="):
        sim["P.g"] = 1.0
    assert (sim.recording()["S_to_P"].inh == -1).all()


def test_inputs_with_a_sample_for_each_step_run_out():
    sim = recurrent().simulator(inputs={"P.drive": xr.DataArray(np.ones(3), dims="time")})
    sim.step(3)
    assert sim["P.I"].shape == (5,)
    for n, cause in [(1, "0 are left"), (-1, "whole number"), (0.5, "whole number")]:
        with pytest.raises(rs.RatesimError, match=cause):
            sim.step(n)


@pytest.mark.parametrize("n", [1, 7, 5000])
def test_divergence_is_found_at_its_step(n):
    net = rs.Network(rs.Population(1, "dr/dt = 1 + r**2", name="P"), dt=0.01)
    with pytest.raises(rs.DivergenceError) as expected:
        net.run(5)
    sim = net.simulator(record=["P.r"])
    with pytest.raises(rs.DivergenceError) as found:  # noqa: PT012
        while True:
            sim.step(n)
    assert str(found.value) == str(expected.value)
    assert_trees_close(found.value.recording, expected.value.recording)


def test_edits_between_runs_are_noticed():
    def edited(run_between):
        net = recurrent(
            delay=np.full((5, 5), 0.2), line="I_post = g * w * r_pre (summed)", params={"g": 1}
        )
        synapses = net["P_to_P"]
        for edit in (
            lambda: net["P"].drive.fill(2),
            lambda: synapses.w.__imul__(0.5),
            lambda: synapses.delay[0].fill(0.4),
            lambda: synapses.set("g", np.eye(5)),
            lambda: synapses.set("w", scipy.sparse.eye_array(5)),
            lambda: net["P"].set("tau", 3),
        ):
            if run_between:
                net.run(1, backend="numpy")
            edit()
        return net.run(1, backend="numpy")

    assert_trees_close(edited(True), edited(False))


def test_the_split_can_be_the_first_thing_read_after_a_step(backend):
    net = recurrent()
    sim, rec = net.simulator(backend=backend), net.run(0.2)
    sim.step()
    np.testing.assert_allclose(sim["P_to_P.exc"], rec["P_to_P"].exc[1])
    sim["P.drive"], sim["P.tau"] = 0, 2
    np.testing.assert_allclose(sim["P_to_P.inh"], rec["P_to_P"].inh[1])
    assert_trees_close(sim.recording()["final"], net.run(0.1, record=[])["final"], 1e-12)
