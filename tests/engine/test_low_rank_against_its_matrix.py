"""`low_rank(m, n)` does what the matrix m @ n.T does, without forming it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from engine.test_adjoint_against_autograd import assert_agree, both_ways
from support import CELL, CURRENT, assert_trees_close, recurrent

import ratesim as rs
from ratesim import RatesimError, connect

RECORD = ["P.r", "Q.r", *(f"{s}.{v}" for s in "ST" for v in ("exc", "inh", "exc_sent", "inh_sent"))]


def factors(rank):
    rng = np.random.default_rng(rank)
    return rng.normal(size=(5, rank)), rng.normal(size=(7, rank))


def loop(w, line=CURRENT, sign=None, **options):
    """P sends to Q, and Q sends back through the transpose."""
    rng = np.random.default_rng(0)
    p = rs.Population(7, CELL, name="P", params={"tau": 1.0}, sign=sign)
    q = rs.Population(5, CELL, name="Q", params={"tau": 1.0})
    p.r, q.r = rng.normal(size=7), rng.normal(size=5)
    up = rs.Synapses(p, q, line, w=w, name="S", **options)
    return rs.Network(p, q, up, rs.Synapses(q, p, line, w=up.T, name="T"), dt=0.1, method="euler")


@pytest.mark.parametrize(
    ("rank", "summand", "backend"),
    [
        *((rank, "w * r_pre", b) for rank in (2, 9) for b in ("numpy", "torch")),
        (2, "w * r_pre", "numba"),
        (1, "-w * r_pre / N_incoming", "numpy"),
        (2, "abs(w) * r_pre / N", "numpy"),
        (2, "w * sin(r_pre - r_post) + w", "numpy"),
        (3, "w * tanh(r_pre - r_post)", "numpy"),
    ],
)
def test_runs_and_splits_as_the_matrix(rank, summand, backend):
    (m, n), line = factors(rank), f"I_post = {summand} (summed)"
    thin, full = (loop(w, line).lesion("P", [2]) for w in (connect.low_rank(m, n), m @ n.T))
    recs = thin.run(1, record=RECORD, backend=backend), full.run(1, record=RECORD, backend="numpy")
    assert_trees_close(*(rec.drop_nodes("final") for rec in recs), 1e-11)


@pytest.mark.parametrize("rank", [2, 9])
def test_the_factors_train(rank):
    m, n = factors(rank)
    thin = loop(connect.low_rank(m, n), trainable=True)
    drive = {"P.drive": np.random.default_rng(0).normal(size=(3, 5, 7))}
    compiled, interpreted = both_ways(thin, 5, drive, ["Q.r"])
    assert_agree(compiled, interpreted)
    full = loop(m @ n.T, trainable=True).to_torch(backend="torch")
    module = thin.to_torch(backend="torch")
    for each in (full, module):
        each(5, record=["Q.r"])["Q.r"].square().sum().backward()
    (by_w,), (by_factors,) = ([p.grad.numpy() for p in x.parameters()] for x in (full, module))
    np.testing.assert_allclose(by_factors, np.vstack([by_w @ n, by_w.T @ m]), atol=1e-11)
    torch.optim.SGD(module.parameters(), 0.1).step()
    np.testing.assert_allclose(module.to_network()["S"].w, np.vstack([m, n]) - 0.1 * by_factors)


def test_a_large_matrix_is_never_formed():
    m, n = np.random.default_rng(0).normal(size=(2, 100_000, 2))
    tracemalloc.start()
    net = recurrent(100_000, w=connect.low_rank(m, n / len(n)))
    rec, summary = net.run(0.2, backend="numpy"), str(net)
    w = net["P_to_P"].w
    batch = {"P_to_P.w": xr.DataArray([w, 2 * w], dims=("trial", "post_then_pre", "rank"))}
    swept = net.run(0.1, inputs=batch, record=["P.I"], backend="numpy")["P"].I.isel(time=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(rec["P"].I[0], m @ (n.T @ net["P"].r) / len(n), atol=1e-12)
    np.testing.assert_allclose(swept[1], 4 * rec["P"].I[0], atol=1e-12)
    assert peak < 300e6
    assert "10,000,000,000 synapses, of rank 2" in summary


def test_files_and_fingerprints(tmp_path):
    net = loop(connect.low_rank(*factors(2)))
    net.save(tmp_path / "net.nc")
    loaded = rs.load(tmp_path / "net.nc")
    assert_trees_close(loaded.run(1, backend="numpy"), net.run(1, backend="numpy"))
    assert rs.storage.fingerprint(loaded) == rs.storage.fingerprint(net)
    loaded["S"].w[-1, 0] += 1
    assert rs.storage.fingerprint(loaded) != rs.storage.fingerprint(net)


def test_the_action_is_that_of_the_product():
    m, n = map(np.abs, factors(2))
    rules = [connect.low_rank(a * m, b * n) for a, b in ((1, 1), (-1, -1), (-1, 1))]
    assert [loop(rule).action("S") for rule in rules] == ["excitatory", "excitatory", "inhibitory"]


def test_training_keeps_dales_law():
    signs, (m, n) = np.array([1, 1, -1, 1, -1, -1, 1]), map(np.abs, factors(2))
    net = loop(connect.low_rank(m, signs[:, None] * n), sign=signs, trainable=True)
    module = net.to_torch(backend="torch")
    (stacked,) = module.parameters()
    stacked.data += torch.tensor(np.random.default_rng(0).normal(size=stacked.shape))
    module.project()
    m, n = np.split(module.to_network()["S"].w, [5])
    assert (m @ n.T * signs).min() >= 0 < (m @ n.T).max()
    with pytest.raises(RatesimError, match="through its factors"):
        loop(connect.low_rank(*factors(2)), sign=signs)


def test_factors_are_matched_by_label():
    cells = rs.Population(3, "r \n I", name="P", coords={"unit": list("abc")})
    m = pd.DataFrame({"u": [1, 2, 3], "v": [4, 5, 6]}, list("cab"))
    n = xr.DataArray([[7, 8, 9], [0, 1, 2]], coords={"mode": ["v", "u"], "pre": list("bca")})
    w = rs.Synapses(cells, cells, CURRENT, w=connect.low_rank(m, n)).w
    np.testing.assert_array_equal(w.T, [[2, 3, 1, 2, 0, 1], [5, 6, 4, 9, 7, 8]])


M, N = factors(2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"w": connect.low_rank(M.T, N)}, "transposed"),
        ({"w": connect.low_rank(M, N[:, 0])}, "same rank"),
        ({"bounds": (0, None)}, "never forms"),
        ({"normalize": "l2"}, "never forms"),
        ({"mask": np.ones((5, 7), bool)}, "cannot have a mask"),
        ({"delay": np.ones((5, 7))}, "of low rank"),
        ({"line": f"{CURRENT} \n dw/dt = -w"}, "cannot have a learning rule"),
        ({"line": f"{CURRENT} \n w : mV"}, "cannot have a unit"),
        ({"line": "I_post = w * r_pre * randn() (summed)"}, "no noise"),
    ],
)
def test_bad_use_names_the_cause(options, cause):
    with pytest.raises(RatesimError, match=cause):
        loop(**{"w": connect.low_rank(M, N)} | options)
