"""float32 keeps late times and small increments. Late starts keep the runs short."""

import os

import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
from engine.random_networks import random_network
from support import assert_trees_close, recurrent, sweep

import ratesim as rs
from ratesim import ms
from ratesim.backends.torch import blocks as torch_blocks
from ratesim.plan.passes import precision

LATE = 6_000_000  # steps of 0.1 ms
FREQUENCIES = np.array([0.0401, 0.0173, 0.0089])  # per ms
METHODS = ["euler", "heun", "rk4", "exponential_euler"]


def lone(equations, size=1, dt=0.1, method="euler", **params):
    cells = rs.Population(size, equations, name="P", params=params)
    return rs.Network(cells, dt=dt, method=method)


def in_full(final, name):
    return sum(final[f"digits{n}({name})"].astype(float) for n in range(3))


def late(net, duration, dtype="float32", **options):
    start = net.run(net.clock.dt, dtype=dtype)
    start["final"].attrs["step"] = LATE
    return net.run(duration, start=start, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("equations", "expected"),
    [
        ("x = sin(2*pi*0.04*t)", lambda t, f: np.sin(2 * np.pi * 0.04 * t)),
        ("w = 2*pi*f \n a = w*t + 1 \n x = cos(a)", lambda t, f: np.cos(2 * np.pi * f * t + 1)),
        ("x = where(f > 0, sin(sqrt(f) * t), 0)", lambda t, f: np.sin(np.sqrt(f) * t)),
        ("x = t % (1 / f)", lambda t, f: t % (1 / f)),
        ("x = f*t - floor(f*t)", lambda t, f: f * t % 1),
        ("x = t >= onset", lambda t, f: t >= 600_000.3),
        ("x = t > onset + 0.01", lambda t, f: t > 600_000.31),
        ("x = exp(-(t - onset) / 2)", lambda t, f: np.exp(-(t - 600_000.3) / 2)),
        ("dy/dt = 1 - y \n x = sin(f*t - y) - sin(f*t)*cos(y) + cos(f*t)*sin(y)", lambda t, f: 0),
        ("a = where(t < onset, t, prev(a)) \n x = t - a", lambda t, f: (t - 600_000.2).clip(0)),
    ],
)  # fmt: skip
def test_late_times(backend, equations, expected):
    rec = late(lone(equations, 3, f=FREQUENCIES, onset=600_000.3), 5, backend=backend)["P"]
    assert rec.x.dtype == np.float32
    assert abs(rec.x.values - expected(rec.time.values[:, None], FREQUENCIES)).max() < 1e-5


@pytest.mark.parametrize("method", ["heun", "rk4"])
def test_late_times_in_the_stages_of_a_step(backend, method):
    net = lone("drive = cos(f*t) \n dx/dt = drive - x", method=method, f=1.1)
    single, double = (late(net, 5, d, backend=backend)["P"].x for d in ("float32", "float64"))
    np.testing.assert_allclose(single, double, atol=1e-6)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_late_times_in_synapses(backend, form):
    equations = "phase = f * t \n I : 1 \n J : 1"
    cells = rs.Population(3, equations, name="P", params={"f": FREQUENCIES})
    w, g = np.array([[1.0, 2], [3, 4]]), np.array([[0.11, 0.23], [0.37, 0.41]])
    lines = "I_post = w * sin(phase_pre - phase_post) (summed)", "J_post = w * sin(g*t) (summed)"
    net = rs.Network(
        cells,
        rs.Synapses(cells[1:], cells[:2], lines[0], w=form(w), name="A"),
        rs.Synapses(cells[1:], cells[:2], lines[1], w=form(w), params={"g": g}, name="B"),
        dt=0.1,
    )
    rec = late(net, 1, backend=backend)["P"]
    t, apart = rec.time.values[:, None, None], FREQUENCIES[1:] - FREQUENCIES[:2, None]
    np.testing.assert_allclose(rec.I[:, :2], (w * np.sin(apart * t)).sum(-1), atol=1e-5)
    np.testing.assert_allclose(rec.J[:, :2], (w * np.sin(g * t)).sum(-1), atol=1e-5)


def test_frequencies_given_as_inputs(backend):
    inputs = {"P.f": sweep("f", FREQUENCIES)}
    rec = late(lone("y = sin(f*t)", f=1.0), 1, inputs=inputs, backend=backend)["P"]
    assert abs(rec.y - np.sin(rec.f.f * rec.time)).max() < 1e-6


@pytest.mark.parametrize(
    ("equations", "change"),
    [
        ("dx/dt = 1 / tau", 1),
        ("dx/dt = (3 - x) / tau", 2),
        ("dx/dt = -x * 0.1 / tau", -0.1),
        ("error = 2 - x \n dx/dt = tanh(error) / tau", np.tanh(1)),
        ("dx/dt = where(x < 0, -x, 1 / tau)", 1),
        ("gate : 1 \n dx/dt = -gate * x + 1 / tau", 1),
        ("x = prev(x) + dt / tau", 1),
        ("x = clip(prev(x) + dt / tau, 0, 2)", 1),
        ("x = relu(prev(x) + dt / tau)", 1),
        ("x = (1 - dt / tau) * prev(x) + 3 * dt / tau", 2),
    ],
)
def test_increments_below_the_last_digit(backend, equations, change):
    net = lone(equations, tau=1e7)
    net["P"].x = 1
    final = net.run(100, dtype="float32", backend=backend)["final/P"].x
    assert final.dtype == np.float32
    assert final.item() == pytest.approx(1 + change * 1e-5, abs=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_a_phase_that_has_grown_large(backend, method):
    net = lone("dphase/dt = 2*pi*f \n x = sin(phase)", 3, method=method, f=FREQUENCIES)
    net["P"].phase = 1e6 + 0.01
    rec = net.run(10, dtype="float32", backend=backend)["P"]
    expected = np.sin(1e6 + 0.01 + 2 * np.pi * FREQUENCIES * rec.time.values[:, None])
    np.testing.assert_allclose(rec.x, expected, atol=1e-6)


@pytest.mark.parametrize("delay", [0.3, np.array([[0, 0.2], [0.5, 0.1]])])
def test_large_phases_through_delays(backend, delay):
    def run(phase, duration, **options):
        cells = rs.Population(2, "dphase/dt = 1 + I \n I : 1", name="P")
        cells.phase = phase + np.array([0, 0.7])
        line = "I_post = w * sin(phase_pre - phase_post) (summed)"
        net = rs.Network(cells, rs.Synapses(cells, cells, line, w=0.5, delay=delay), dt=0.1)
        return net.run(duration, backend=backend, **options)

    whole = run(1e6, 3, dtype="float32")
    np.testing.assert_allclose(whole["P"].I, run(0, 3)["P"].I, atol=1e-6)
    second = run(1e6, 1.7, dtype="float32", start=run(1e6, 1.3, dtype="float32"))
    assert_trees_close(second["final"], whole["final"])


def test_a_clock_does_not_drift():
    rec = lone("dclock/dt = 1").run(100_000, dtype="float32", record=[])
    assert rec["final/P"].clock == 100_000


def learning(rule="r_pre / (3600*second)", **options):
    cell = rs.Population(2, "r = 1 \n I : 1", name="P")
    lines = f"I_post = w * r_pre (summed) \n dw/dt = {rule}"
    return rs.Network(cell, rs.Synapses(cell, cell, lines, w=1.0, name="S", **options), dt=0.1 * ms)


@pytest.mark.parametrize(
    "rule", ["r_pre / (3600*second)", "r_post * (2 * r_pre - r_post * w) / (3600*second)"]
)
def test_slow_weights_learn(backend, rule):
    rec = learning(rule).run(36 * ms, dtype="float32", backend=backend)
    np.testing.assert_allclose(rec["final/S"].w, 1 + 1e-5, atol=1e-7, rtol=0)


def test_a_weight_leaves_its_bound_as_if_it_had_never_pressed_on_it(backend):
    net = learning("where(t < 18*ms, 1, -1) / (1800*second)", bounds=(0, 1))
    rec = net.run(36 * ms, dtype="float32", backend=backend)
    np.testing.assert_allclose(in_full(rec["final/S"], "w"), 1 - 1e-5, atol=1e-12, rtol=0)


SLOW = "dx/dt = (3 - x) / tau \n y = prev(y) + dt / tau \n z = sin(t) * x"


def test_only_slow_states_are_wide():
    net = lone(SLOW, tau=10.0)
    assert "digits0(x)" not in net.run(1, dtype="float32")["final/P"]
    assert "digits0(x)" in net.run(1, dtype="float32", inputs={"P.tau": 1e7})["final/P"]
    assert "digits0(x)" not in net.run(1, inputs={"P.tau": 1e7})["final/P"]
    oja = recurrent(
        line="I_post = w * r_pre (summed) \n dw/dt = 0.001 * r_post * (r_pre - r_post * w)"
    )
    assert "digits0(w)" not in oja.run(1, dtype="float32")["final/P_to_P"]


@pytest.fixture
def slow():
    net = lone(SLOW, tau=1e7)
    net["P"].x = net["P"].y = 1
    return net


def test_joined_runs_equal_one(backend, slow, tmp_path):
    options = {"dtype": "float32", "backend": backend}
    rs.save_recording(slow.run(1.3, **options), tmp_path / "first.nc")
    slow.run(1.3, to=tmp_path / "stream.nc", **options).close()
    whole = slow.run(3, **options)
    with rs.open_recording(tmp_path / "first.nc") as first:
        assert_trees_close(slow.run(1.7, start=first, **options)["final"], whole["final"])
    with slow.run(3, to=tmp_path / "stream.nc", resume=True, **options) as resumed:
        assert_trees_close(resumed, whole)


def test_a_file_without_wide_states_resumes(slow, tmp_path):
    path = tmp_path / "stream.nc"
    slow.run(50, to=path, dtype="float32").close()
    with h5py.File(path, "r+") as file:
        for name in [name for name in file["final/P"] if name.startswith("digits")]:
            del file["final/P"][name]
    with slow.run(100, to=path, dtype="float32", resume=True) as resumed:
        assert resumed["final/P"].x.item() == pytest.approx(1 + 2e-5, abs=2e-7)


def test_a_state_that_is_set_forgets_its_further_digits(slow):
    first = slow.run(1.3, dtype="float32")
    first["final/P"].x.values[:] = 3
    assert in_full(slow.run(1, start=first, dtype="float32")["final/P"], "x") == 3


def test_a_sweep_from_fast_to_slow(slow):
    taus = sweep("tau", [10.0, 1e7])
    result = rs.sweep(slow, 100, inputs={"P.tau": taus}, dtype="float32", part_size=1)
    np.testing.assert_allclose(
        result["final/P"].x[:, 0], 3 - 2 * (1 - 0.1 / taus) ** 1000, rtol=1e-5
    )
    assert result["final/P"].x[1, 0] > 1.00001


@pytest.mark.parametrize("compile", [False, True])
def test_in_torch(compile, monkeypatch):
    monkeypatch.setattr(torch_blocks, "compile_graph", lambda graph, device: graph)
    monkeypatch.setattr(torch_blocks, "_graphs", {})
    equations = "dx/dt = (drive - x) / tau \n y = sin(f*t) \n drive : 1"
    cells = rs.Population(
        1, equations, name="P", params={"f": 1.0, "tau": 1.0}, trainable=["drive"]
    )
    cells.x, cells.drive = 1, 2
    net, t = rs.Network(cells, dt=0.1), np.arange(96) / 10
    module = net.to_torch(dtype="float32", compile=compile)
    module(96, {"P.tau": torch.tensor([1.0])})
    inputs = {"P.tau": 1e7, "P.f": 1e5 + 0.1}
    out = module(96, inputs, recompute=32)
    out["P.x"][0, -1].sum().backward()
    assert module["P.drive"].grad.item() == pytest.approx(9.5e-7, rel=1e-4)
    rec = net.run(9.6, inputs=inputs, dtype="float32", backend="torch", compile=compile)
    for x, y in [
        (out["P.x"].detach(), out["P.y"].detach()),
        (rec["P"].x.values, rec["P"].y.values),
    ]:
        np.testing.assert_allclose(x.ravel(), 1 + t / 1e7, atol=7e-8, rtol=0)
        np.testing.assert_allclose(y.ravel(), np.sin((1e5 + 0.1) * t), atol=1e-6)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RATESIM_RANDOM_NETWORKS", 3))))
def test_random_networks_with_every_state_wide(seed, backend, monkeypatch):
    monkeypatch.setattr(precision, "LEAST_LEAK", np.inf)
    network, options = random_network(seed)
    single = network.run(1.2, dtype="float32", backend=backend, **options)
    for path, node in network.run(1.2, backend="numpy", **options).subtree_with_keys:
        for name, array in node.data_vars.items():
            assert single[path][name].dtype == np.float32
            np.testing.assert_allclose(single[path][name], array, rtol=1e-4, atol=1e-4)
