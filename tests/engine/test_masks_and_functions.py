"""`mask=` and `connect.from_function`, against matrices that are written out."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import CURRENT, recurrent

import ratesim as rs
from ratesim import RatesimError, connect, ms

RNG = np.random.default_rng(0)
MASK, W = RNG.random((5, 5)) < 0.5, RNG.normal(size=(5, 5))
HALF = np.where(RNG.random((5, 5)) < 0.5, W, 0)


def cells(shape, **options):
    return rs.Population(shape, "r \n I", name="P", **options)


@pytest.mark.parametrize("mask", [MASK, MASK.astype(int).tolist(), scipy.sparse.coo_array(MASK)])
@pytest.mark.parametrize("w", [W, 2.0, scipy.sparse.csr_array(HALF), connect.random(0.5)])
def test_a_mask_keeps_some_of_the_synapses(w, mask):
    whole, kept = (recurrent(w=w, mask=m)["P_to_P"].w for m in (None, mask))
    whole = scipy.sparse.csr_array(whole).toarray()
    np.testing.assert_array_equal(kept.toarray(), whole * MASK)
    assert kept.nnz == np.count_nonzero(whole * MASK)


def test_only_masked_in_synapses_learn_even_from_zero():
    net = recurrent(w=0, mask=MASK, line=f"{CURRENT} \n dw/dt = 1")
    np.testing.assert_allclose(net.run(1, backend="numpy")["final/P_to_P"].w, MASK)
    module = recurrent(w=0, mask=MASK, trainable=True).to_torch(backend="torch")
    assert [p.numel() for p in module.parameters()] == [MASK.sum()]


def test_the_mask_outlasts_new_weights_and_files(tmp_path):
    net = recurrent(w=scipy.sparse.csr_array(HALF), mask=MASK)
    net.save(tmp_path / "net.nc")
    loaded = rs.load(tmp_path / "net.nc")
    unmasked = recurrent(w=net["P_to_P"].w)
    prints = [rs.storage.fingerprint(each) for each in (net, loaded, unmasked)]
    assert prints[0] == prints[1] != prints[2]
    assert "within a mask" in str(loaded)
    loaded["P_to_P"].w = W
    np.testing.assert_array_equal(loaded["P_to_P"].w.toarray(), W * MASK)


def test_a_mask_is_matched_by_label():
    group = cells(2, coords={"unit": ["a", "b"]})
    mask = pd.DataFrame([[True, True], [False, False]], ["b", "a"], ["b", "a"])
    mask = mask.rename_axis(index="pre", columns="post")
    w = rs.Synapses(group, group, CURRENT, w=1, mask=mask).w
    np.testing.assert_array_equal(w.toarray(), [[0, 1], [0, 1]])


def weights(f, post, pre=None, line=CURRENT):
    return rs.Synapses(pre or post, post, line, w=connect.from_function(f)).w


def test_a_function_gets_labels_or_numbers():
    angle = np.array([0.0, 0.5, 2.0])
    ring = cells(3, dims="angle", coords={"angle": angle, "kind": ("angle", list("EIE"))})
    expected = np.sin(angle[:, None] - 2 * angle[[2, 0]])
    np.testing.assert_array_equal(
        weights(lambda a, b: np.sin(a - 2 * b), ring, ring[[2, 0]]), expected
    )
    by_kind = weights(lambda post, pre: np.where(pre.kind == "E", post["angle"], -1), ring)
    np.testing.assert_array_equal(by_kind, [[0, -1, 0], [0.5, -1, 0.5], [2, -1, 2]])
    lower = weights(lambda post, pre: np.ma.masked_where(post <= pre, post - pre), cells(3))
    assert (lower.nnz, lower.toarray().tolist()) == (3, [[0, 0, 0], [1, 0, 0], [2, 1, 0]])


def test_a_function_gets_each_dimension_and_its_unit():
    def f(post, pre):
        (y, x), (_, across) = post, pre
        return 100 * y + 10 * (x - across) + pre.y

    y, x = np.indices((2, 3)).reshape(2, -1)
    np.testing.assert_array_equal(
        weights(f, cells((2, 3))), 100 * y[:, None] + 10 * (x[:, None] - x) + y
    )
    line = cells(2, dims="lag", coords={"lag": [0, 500] * ms, "gain": ("lag", [1, 3])})
    w = weights(lambda post, pre: post.gain * (post - pre) / rs.second, line)
    np.testing.assert_allclose(w, [[0, -0.5], [1.5, 0]])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mask": W}, "must be boolean"),
        ({"mask": MASK[:2]}, r"indexed \[post, pre\]"),
        ({"w": connect.from_function(lambda post, pre: post[0])}, "each pair"),
        ({"w": connect.from_function(lambda post, pre: max(post, pre))}, "arrays of all pairs"),
        ({"w": connect.from_function(lambda post, pre: post * ms)}, "has no unit"),
    ],
)
def test_bad_use_names_the_cause(options, cause):
    with pytest.raises(RatesimError, match=cause):
        recurrent(**options)
