import os

import numpy as np
import pytest
from engine.random_networks import random_network
from support import assert_trees_close, joined, recurrent

import ratesim as rs
from ratesim.backends.cpu.runtime import engine, threads

SEEDS = range(int(os.environ.get("RATESIM_RANDOM_NETWORKS", 12)))


@pytest.mark.parametrize(
    ("seed", "is_tiny"), [*((seed, False) for seed in SEEDS), *((seed, True) for seed in (3, 7, 9))]
)
def test_random_networks_agree(seed, is_tiny, monkeypatch):
    network, options = random_network(seed, (1, 2, 2), 0) if is_tiny else random_network(seed)
    assert ("* k + " in network.source(**options)) == is_tiny  # written out unit by unit
    reference = network.run(1.2, backend="numpy", **options)
    assert_trees_close(network.run(1.2, backend="torch", **options), reference, 1e-10)
    compiled = network.run(1.2, backend="numba", **options)
    assert_trees_close(compiled, reference, 1e-10)

    # Three threads, on any machine and however little work there is.
    monkeypatch.setattr(engine, "_WORTH_THREADS", 0)
    for division in (threads.Division(1, 3, True, 1), threads.Division(4, 3, False, 1)):
        monkeypatch.setattr(engine, "divide", lambda *_, chosen=division: chosen)
        assert_trees_close(network.run(1.2, **options), reference, 1e-10)


@pytest.mark.parametrize("seed", SEEDS)
def test_excitation_and_inhibition_add_up_to_each_target(seed):
    network, options = random_network(seed)
    rec = network.run(1.2, backend="numpy", **options)
    for name in network.populations:
        for target in "IJ":
            sources = [
                s for s in network.synapses.values() if (s.post.name, s.target) == (name, target)
            ]
            total = sum(s.effect * (rec[s.name].exc + rec[s.name].inh) for s in sources)
            np.testing.assert_allclose(rec[name][target] - total, 0, atol=1e-12)
    parts = rec["S0"]
    assert (parts.exc >= 0).all()
    assert (parts.inh <= 0).all()
    for sign in ("exc", "inh"):
        sent, received = (parts[key].sum(parts[key].dims[-1]) for key in (f"{sign}_sent", sign))
        np.testing.assert_allclose(sent, received, atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_two_joined_runs_are_one_long_run_exactly(seed, backend):
    network, options = random_network(seed)
    inputs = {
        key: value.assign_coords(time=np.arange(12) / 10) if "time" in value.dims else value
        for key, value in options["inputs"].items()
    }
    options |= {"inputs": inputs, "backend": backend}
    whole = network.run(1.2, **options)
    first = network.run(0.5, **options)
    second = network.run(0.7, start=first, **options)
    tolerance = 0 if backend == "numba" else 1e-13  # BLAS rounds by the batch's size
    assert_trees_close(second["final"], whole["final"], tolerance)
    for name in network.populations:
        both = joined(first, second, name)
        np.testing.assert_array_equal(both.time, whole[name].time)
        np.testing.assert_allclose(
            both.r.transpose(*whole[name].r.dims), whole[name].r, 0, tolerance
        )


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_single_precision_stays_single_and_close(seed, backend):
    network, options = random_network(seed)
    rec = network.run(1.2, backend=backend, dtype="float32", **options)
    assert {str(v.dtype) for node in rec.subtree for v in node.data_vars.values()} == {"float32"}
    rec = rec.map_over_datasets(lambda d: d.drop_vars([v for v in d if v.startswith("digits")]))
    assert_trees_close(rec, network.run(1.2, backend="numpy", **options), 1e-4)


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_what_is_recorded_changes_no_bit(seed):
    network, options = random_network(seed)
    bare = network.run(1.2, inputs=options["inputs"], record=[])
    assert_trees_close(bare["final"], network.run(1.2, every=0.3, **options)["final"])


@pytest.mark.parametrize("density", [1.0, 0.02])
@pytest.mark.parametrize("trials", [1, 3, 70])
def test_large_products_agree(density, trials):
    rng = np.random.default_rng(1)
    w = rng.normal(size=(301, 301)) * (rng.random((301, 301)) < density) / 17
    network = recurrent(301, w=w, cell="dr/dt = -r + tanh(I + drive) + xi \n I \n drive")
    network["P"].r[::2] = 0  # silent units are skipped
    options = {"trials": trials, "record": ["P", "P_to_P", "P_to_P.inh_sent"]}
    assert_trees_close(
        network.run(0.5, **options), network.run(0.5, backend="numpy", **options), 1e-10
    )


def test_compare_backends_reports_errors_and_times():
    table = rs.compare_backends(recurrent(), 2.0)
    assert list(table.backend.values) == ["numpy", "numba", "torch"]
    assert table.max_error.sel(backend="numpy") == 0
    assert table.max_error.max() < 1e-10
    assert (table.run_time > 0).all()
    assert (table.compile_time >= 0).all()
    assert 0 < rs.compare_backends(recurrent(), 2.0, dtype="float32").max_error.max() < 1e-5


def test_weights_too_large_for_the_caches_agree():
    """They are read in another order, and a sparse matrix back and forth."""
    rng = np.random.default_rng(2)
    w = rng.normal(size=(1501, 1501)) / 40
    for weights in (w, w * (rng.random(w.shape) < 0.02)):
        network = recurrent(1501, w=weights)
        assert_trees_close(network.run(0.3), network.run(0.3, backend="numpy"), 1e-10)
