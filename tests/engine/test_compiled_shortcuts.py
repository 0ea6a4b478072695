"""The compiled backend's ways of saving work, against sums written out in NumPy."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from engine.random_networks import random_network
from support import assert_trees_close, joined, sweep

import ratesim as rs
from ratesim.backends.cpu.operators import panels
from ratesim.backends.cpu.runtime import engine, threads


def delayed_network(seed, longest, shortest=0, sparse=False, method="euler", reads="I", term=""):
    rng = np.random.default_rng(seed)
    equations = f"dr/dt = -r + tanh({reads} + sin(t * (1 + i) / 7)) \n I : 1"
    cells = rs.Population(13, equations, name="P")
    cells.r = rng.normal(size=13)
    w = rng.normal(size=(13, 13)) * (rng.random((13, 13)) < 0.7) / 4
    lags = rng.integers(shortest, longest + 1, w.shape)
    synapses = rs.Synapses(
        cells,
        cells,
        f"I_post = {term or 'w * r_pre'} : 1 (summed)",
        w=scipy.sparse.csr_array(w) if sparse else w,
        delay=lags / 10,
        name="S",
    )
    return rs.Network(cells, synapses, dt=0.1, method=method), w, lags


def on_three_threads(monkeypatch, is_team):
    monkeypatch.setattr(engine, "_WORTH_THREADS", 0)
    monkeypatch.setattr(threads.Crowding, "is_crowded", False)
    division = threads.Division(1 if is_team else 2, 3, is_team, 1)
    monkeypatch.setattr(engine, "divide", lambda *_: division)


@pytest.mark.parametrize("reads", ["I", "0"], ids=["drives the cells", "is only recorded"])
@pytest.mark.parametrize(("shortest", "longest"), [(1, 3), (1, 8), (8, 9), (1, 60), (0, 60)])
def test_each_synapse_reads_its_own_past(shortest, longest, reads):
    network, w, lags = delayed_network(longest, longest, shortest, longest == 9, reads=reads)
    rec = network.run(300)  # long enough for the history to be laid out anew
    r, steps = rec["P"].r.values, np.arange(3000)[:, None, None]
    terms = w * r[np.maximum(steps - lags, 0), np.arange(13)]
    np.testing.assert_allclose(rec["P"].I, terms.sum(2), atol=1e-13)
    np.testing.assert_allclose(rec["S"].exc, np.maximum(terms, 0).sum(2), atol=1e-13)
    np.testing.assert_allclose(rec["S"].inh, np.minimum(terms, 0).sum(2), atol=1e-13)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_delayed_sums_depend_on_no_cut_sampling_or_thread(dtype, monkeypatch):
    network = delayed_network(0, 40)[0]
    starts = xr.DataArray(np.linspace(-1, 1, 5), coords={"start": np.arange(5)})
    options = {"dtype": dtype, "inputs": {"P.r": starts}}
    whole = network.run(20, **options)
    first = network.run(4.3, **options)
    rest = network.run(15.7, start=first, dtype=dtype)
    xr.testing.assert_equal(joined(first, rest, "S"), whole["S"].to_dataset())
    for every in (3, 8, 11):
        thinned = network.run(20, every=every / 10, **options)
        np.testing.assert_array_equal(thinned["S"].inh, whole["S"].inh[:, ::every])
    assert_trees_close(network.run(20, record=[], **options)["final"], whole["final"])
    for is_team in (True, False):
        on_three_threads(monkeypatch, is_team)
        assert_trees_close(network.run(20, **options), whole)


def test_delayed_products_agree_with_the_loop_over_synapses(backend):
    network = delayed_network(1, 20, method="rk4")[0]
    options = {"backend": backend, "record": ["P", "S", "S.exc_sent"]}
    looped = delayed_network(1, 20, method="rk4", term="minimum(w * r_pre, 1e9)")[0]
    assert "DelayedProduct" in network.source()
    assert "DelayedProduct" not in looped.source()
    assert_trees_close(network.run(6, **options), looped.run(6, **options), 1e-12)


def test_an_infinite_value_arrives_at_each_synapse_after_its_own_lag(backend):
    senders = rs.Population(2, "x : 1", name="X")
    cells = rs.Population(2, "ds/dt = 1 / I \n I : 1", name="P")
    line, lags = "I_post = w * x_pre (summed)", np.array([[0, 3], [3, 3]])
    network = rs.Network(senders, cells, rs.Synapses(senders, cells, line, w=1, delay=lags), dt=1)
    x, expected = np.ones((8, 2)), np.full((8, 2), 2.0)
    x[2, 0] = expected[2, 0] = expected[5, 1] = np.inf
    inputs = {"X.x": xr.DataArray(x, dims=("time", "unit"))}
    np.testing.assert_array_equal(network.run(8, inputs=inputs, backend=backend)["P"].I, expected)


def feedforward(w, x):
    senders = rs.Population(len(x), "x : 1", name="X")
    cells = rs.Population(len(w), "dr/dt = I \n I : 1", name="P")
    synapses = rs.Synapses(senders, cells, "I_post = w * x_pre (summed)", w=w, name="S")
    inputs = {"X.x": xr.DataArray([x], dims=("time", "unit"))}
    return rs.Network(senders, cells, synapses, dt=1), inputs


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_leaving_out_faint_units_changes_no_bit(seed, signed, dtype, monkeypatch):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(400, 200))
    x = rng.random(200) * (rng.choice([-1, 1], 200) if signed else 1)
    x[100:] *= np.finfo(dtype).eps * 10.0 ** -(4 + 3 * seed)
    w[70, :100] = 0  # hears the faint units alone
    w[200, :100] = np.abs(w[200, :100]) * np.sign(x[:100])  # is inhibited by them alone
    network, inputs = feedforward(w, x)
    rec = network.run(1, inputs=inputs, dtype=dtype)
    terms, tolerance = w * x, 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(rec["S"].exc[0], np.maximum(terms, 0).sum(1), rtol=tolerance)
    np.testing.assert_allclose(rec["S"].inh[0], np.minimum(terms, 0).sum(1), rtol=tolerance)
    assert (abs(rec["P"].I[0] - terms.sum(1)) <= tolerance * abs(terms).sum(1)).all()
    bare = network.run(1, inputs=inputs, dtype=dtype, record=[])
    assert_trees_close(bare["final"], rec["final"])

    def never_absorbed(matrix, dtype, packed=panels.packed):
        weights = packed(matrix, dtype)
        weights[:, -2:] = np.nan
        return weights

    monkeypatch.setattr(panels, "packed", never_absorbed)
    assert_trees_close(network.run(1, inputs=inputs, dtype=dtype), rec)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_sender_is_never_left_out(value):
    x = np.r_[np.ones(100), np.full(100, 1e-200)]
    network, _ = feedforward(np.ones((200, 200)), x)
    network["X"].x = x
    network["X"].x[150] = value
    rec = network.run(1, strict=False)
    np.testing.assert_array_equal(rec["P"].I, np.full((1, 200), value))


def test_plastic_weights_are_summed_and_changed_in_one_pass():
    rng = np.random.default_rng(0)
    cells = rs.Population(37, "dr/dt = -r + tanh(I) \n I : 1", name="P")
    cells.r = r = rng.normal(size=37)
    w = rng.normal(size=(37, 37)) / 4
    rule = "I_post = w * r_pre (summed) \n dw/dt = r_post * (r_pre - r_post * w)"
    network = rs.Network(cells, rs.Synapses(cells, cells, rule, w=w, name="S"), dt=0.1)
    final = network.run(3, record=[])["final"]
    for _ in range(30):
        summed, post = w @ r, r[:, None]
        r, w = r + 0.1 * (np.tanh(summed) - r), w + 0.1 * post * (r - post * w)
    np.testing.assert_allclose(final["S"].w, w, atol=1e-12)
    np.testing.assert_allclose(final["P"].I, summed, atol=1e-12)
    assert_trees_close(network.run(3)["final"], final)
    functions = network.source(record=[]).split("@compiled")
    assert any("S_w[k] = " in function and "add_up(" in function for function in functions)


def test_long_loops_read_a_uniform_constant_as_one_number():
    rng = np.random.default_rng(0)
    cells = rs.Population(
        70_000, "dr/dt = (drive - r + mean(r)) / tau \n drive : 1", name="P", params={"tau": 2}
    )
    cells.r = rng.normal(size=70_000)
    others = rs.Population(300, "dr/dt = -r + I \n I : 1", name="Q")
    others.r = rng.normal(size=300)
    rule = "I_post = w * r_pre (summed) \n dw/dt = r_pre * r_post"
    synapses = rs.Synapses(others, others, rule, w=np.zeros((300, 300)), bounds=(-0.1, 0.05))
    network = rs.Network(cells, others, synapses, dt=0.5, method="heun")
    assert "P_drive[k]" not in network.source()
    for drive in (0.3, sweep("level", [1.0, 2.0, 3.0]), rng.normal(size=70_000)):
        options = {"inputs": {"P.drive": drive}}
        assert_trees_close(
            network.run(1.5, **options), network.run(1.5, backend="numpy", **options), 1e-12
        )


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5])
def test_a_team_that_skips_barriers_gives_the_bits_of_one_thread(seed, monkeypatch):
    network, options = random_network(seed)
    options["inputs"].pop("P0.drive", None)  # it has just 12 samples
    monkeypatch.setattr(engine, "divide", lambda *_: threads.Division(1, 1, False, 1))
    alone = network.run(30, **options, strict=False)
    on_three_threads(monkeypatch, is_team=True)
    assert_trees_close(network.run(30, **options, strict=False), alone)
