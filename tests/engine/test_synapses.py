import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from support import CURRENT, assert_trees_close, recurrent, sweep

import ratesim as rs
from ratesim import ms, mV

STORAGE = [np.array, scipy.sparse.csr_array]


def pair(pre=3, post=2, **options):
    source = rs.Population(pre, "r", name="A", **options)
    source.r = np.arange(1, pre + 1)
    return source, rs.Population(post, "y = I \n I \n r", name="B")


@pytest.mark.parametrize("storage", STORAGE)
def test_subgroups_and_transposes(storage, backend):
    source, target = pair(5, 4)
    source = rs.Population(5, "r \n I", name="A")
    source.r, target[1:].r = np.arange(5), [1, 2, 3]
    w = np.array([[1.0, 0], [3, 4], [0, 6]])
    forward = rs.Synapses(source[3:], target[-3:], CURRENT, w=storage(w))
    back = rs.Synapses(
        target[1:], source[:2], "I_post = w * r_pre + 0 * i * j (summed)", w=forward.T
    )
    network = rs.Network(source, target, forward, back, dt=1)
    rec = network.run(1, backend=backend).isel(time=0)
    np.testing.assert_array_equal(rec["B"].I, [0, *w @ [3, 4]])
    np.testing.assert_array_equal(rec["A_to_B"].exc, rec["B"].I)
    np.testing.assert_array_equal(rec["A"].I, [*w.T @ [1, 2, 3], 0, 0, 0])
    forward.w = forward.w * 2
    np.testing.assert_array_equal(network.run(1, backend=backend)["A"].I[0], 2 * rec["A"].I)
    assert back.w.shape == (2, 3)


@pytest.mark.parametrize("storage", STORAGE)
def test_plastic_weights_use_the_old_rates_and_each_element_learns_alone(storage, backend):
    w = np.array([[0.5, 0, -0.2], [0.1, 0.3, 0], [0, 0, 0.4]])
    network = recurrent(3, w=storage(w), line=f"{CURRENT} \n dw/dt = r_post * (r_pre - r_post * w)")
    rec = network.run(2, inputs={"P.drive": sweep("level", [0.5, -1])}, backend=backend)
    exists = 1 if storage is np.array else w != 0
    for level in (0.5, -1):
        r, v = network["P"].r, w
        for _ in range(20):
            r, v = (
                r + 0.1 * (np.tanh(v @ r + level) - r),
                v + 0.1 * exists * r[:, None] * (r - r[:, None] * v),
            )
        np.testing.assert_allclose(rec["final/P_to_P"].w.sel(level=level), v, atol=1e-14)
    assert rec["final/P_to_P"].w.dims == ("level", "post", "pre")
    assert "w" not in rec["P_to_P"]

    with pytest.raises(rs.RatesimError, match=r"isel\(level=0\)"):
        network.with_state(rec)
    learned = network.with_state(rec.sel(level=-1))
    frozen = learned.run(1, plastic=False, backend=backend)
    np.testing.assert_allclose(frozen["final/P_to_P"].w, v, atol=1e-14)
    np.testing.assert_allclose(frozen["P"].r[0], r, atol=1e-14)
    assert type(learned["P_to_P"].w) is type(storage(w))
    from_both = network.run(1, start=rec, plastic=False, backend=backend)
    np.testing.assert_allclose(from_both["P"].r.sel(level=-1), frozen["P"].r, atol=1e-14)


@pytest.mark.parametrize("storage", STORAGE)
def test_bounds_signs_and_norms_hold_under_plasticity(storage, backend):
    def learned(w, rule, sign=None, **options):
        source, target = pair(sign=sign)
        synapses = rs.Synapses(
            source, target, f"{CURRENT} \n dw/dt = {rule}", w=storage(w), **options
        )
        return (
            rs.Network(source, target, synapses, dt=0.5).run(9, backend=backend)["final/A_to_B"].w
        )

    ones = np.ones((2, 3))
    np.testing.assert_array_equal(learned(ones, "r_pre - 2", bounds=(0.5, 3)), [[0.5, 1, 3]] * 2)
    np.testing.assert_array_equal(
        learned(ones * [1, -1, -1], "r_pre - 2", [1, -1, -1]), [[0, -1, 0]] * 2
    )
    np.testing.assert_allclose(
        learned(ones, "20 * r_pre", normalize="l2"), [np.arange(1, 4) / 14**0.5] * 2
    )
    np.testing.assert_allclose(
        learned(ones, "20 * r_pre", normalize="l1"), [np.arange(1, 4) / 6] * 2
    )


def test_what_a_reset_sets_is_not_summed_into():
    cells = rs.Population(2, "dr/dt = I \n I", name="P", threshold="r > 1", reset="I = 0")
    with pytest.raises(rs.RatesimError, match="The reset of 'P' sets 'I'"):
        rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=1)


def test_dales_law_applies_to_effect_times_weight():
    source = rs.Population(2, "r", name="PV", sign="inhibitory")
    target = rs.Population(2, "y = -I + J \n I \n J", name="E")
    subtracted = rs.Synapses(source, target, CURRENT, w=np.eye(2))
    with pytest.raises(rs.RatesimError, match=r"'PV_to_E' breaks Dale's law"):
        rs.Synapses(source, target, "J_post = w * r_pre (summed)", w=np.eye(2))
    with pytest.raises(rs.RatesimError, match="Dale"):
        subtracted.w = -np.eye(2)
    network = rs.Network(source, target, subtracted, dt=1)
    with pytest.raises(rs.RatesimError, match="Dale"):
        network.run(1, inputs={"PV_to_E.w": -1})
    subtracted.w[0, 1] = -1
    with pytest.raises(rs.RatesimError, match="Dale"):
        network.run(1)


def test_synaptic_state_and_parameters_for_each_synapse(backend):
    source, target = pair()
    reversal = np.array([[1.0, 2, 3], [4, 5, 6]])
    lines = "I_post = w * x * E * r_pre (summed) \n dx/dt = -x / tau"
    synapses = rs.Synapses(source, target, lines, w=2, params={"E": reversal, "tau": 2})
    synapses.x = 1
    rec = rs.Network(source, target, synapses, dt=1).run(3, backend=backend)
    np.testing.assert_allclose(rec["B"].I, np.outer([2, 1, 0.5], reversal @ [1, 2, 3]))
    assert rec["A_to_B"].x.dims == ("time", "post", "pre")


def test_weights_can_be_swept_and_have_a_unit(backend):
    source = rs.Population(2, "r : Hz", name="A")
    target = rs.Population(1, "v : volt", name="B")
    source.r = [1, 2] * rs.Hz
    lines = "v_post = w * r_pre * 10*ms : mV (summed) \n w : mV"
    network = rs.Network(
        source,
        target,
        rs.Synapses(source, target, lines, w=scipy.sparse.csr_array([[1, 2]]) * mV),
        dt=1 * ms,
    )
    rec = network.run(1 * ms, backend=backend)
    assert (rec["A_to_B"].exc.item(), rec["A_to_B"].exc.units) == (pytest.approx(5e-5), "V")
    weights = xr.DataArray(
        [[[1, 0]], [[0, 1]]], {"case": [0, 1]}, ("case", "post", "pre"), attrs={"units": "V"}
    )
    np.testing.assert_allclose(
        network.run(1 * ms, inputs={"A_to_B.w": weights}, backend=backend)["B"].v.squeeze(),
        [0.01, 0.02],
    )


def test_delays_for_each_synapse_and_the_value_before_the_start(backend):
    source, target = rs.Population(2, "r = 10 + t + 100 * i", name="A"), pair()[1]
    delays = np.array([[0, 2.4], [3, 0.6]])
    network = rs.Network(
        source, target, rs.Synapses(source, target, CURRENT, w=1, delay=delays), dt=1
    )
    seen = np.maximum(np.arange(7)[:, None, None] - np.round(delays), 0) + np.array([10, 110])
    np.testing.assert_array_equal(network.run(7, backend=backend)["B"].I, seen.sum(2))


def test_a_delay_breaks_a_cycle_and_starts_from_zero_sums(backend):
    cells = rs.Population(1, "r = 1 + I \n I", name="P")
    network = rs.Network(cells, rs.Synapses(cells, cells, CURRENT, w=2, delay=2), dt=1)
    assert network.run(6, backend=backend)["P"].r.values.ravel().tolist() == [3, 3, 7, 7, 15, 15]


def test_lesioned_units_send_nothing_but_still_listen(backend):
    network = recurrent(line="I_post = w * exp(r_pre) (summed)")
    before = network.run(1, backend=backend)
    without = recurrent(
        w=network["P_to_P"].w * [1, 0, 1, 0, 1], line="I_post = w * exp(r_pre) (summed)"
    )
    expected = without.run(1, backend=backend)["P"]
    for lesioned in (
        network.lesion("P", [1, -2]),
        network.lesion("P", np.arange(5) % 2 == 1),
        network.lesion("P", range(1, 2)).lesion("P", {3}),
    ):
        assert_trees_close(lesioned.run(1, backend=backend)["P"], expected, 1e-15)
    assert_trees_close(network.run(1, backend=backend), before)


def test_lesioned_units_leave_sum_mean_and_max(backend):
    cells = rs.Population(3, "x : 1 \n s = sum(x) \n m = mean(x) \n top = max(x)", name="P")
    cells.x = [-1, -2, -6]
    masks = xr.DataArray(np.tri(4, 3, -1, dtype=bool), dims=("trial", "unit"))
    network = rs.Network(cells, dt=1).lesion("P", masks.expand_dims(time=[1]))
    rec = network.run(2, backend=backend)["P"].dataset.isel(unit=0)  # a lesioned unit still listens
    for name, expected in {
        "s": [-9, -8, -6, 0],
        "m": [-3, -8 / 3, -2, 0],
        "top": [-1, -2, -6, 0],
    }.items():
        np.testing.assert_allclose(rec[name].sel(time=0), expected[0])
        np.testing.assert_allclose(rec[name].sel(time=1), expected)


def test_a_lesion_acts_on_a_mean_as_on_its_projection(backend):
    pooled = rs.Population(4, "dr/dt = -r + 1 - mean(r)", name="P")
    wired = rs.Population(4, "dr/dt = -r + 1 - I \n I : 1", name="P")
    synapses = rs.Synapses(wired, wired, "I_post = w * r_pre (summed)", w=1 / 4)
    one, other = (
        rs.Network(*objects, dt=0.1).lesion("P", [0, 1]).run(3, backend=backend)["P"].r
        for objects in ([pooled], [wired, synapses])
    )
    np.testing.assert_allclose(one, other, rtol=1e-14)


def test_many_lesions_at_once_and_from_mid_run(backend):
    network = recurrent(delay=0.2)
    masks = xr.DataArray(np.eye(5, dtype=bool), {"cut": range(5)}, ("cut", "unit"))
    together = network.lesion("P", masks.expand_dims(time=[0.5])).run(1, backend=backend)
    intact = network.run(0.5, backend=backend)
    for unit in (0, 3):
        alone = network.lesion("P", [unit]).run(0.5, start=intact, backend=backend)
        np.testing.assert_allclose(
            together["final/P"].r.sel(cut=unit), alone["final/P"].r, atol=1e-15
        )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"w": np.ones((3, 2))}, r"\[post, pre\].*\(2, 3\).*transposed"),
        ({"w": [[1, np.nan, 1]] * 2}, "NaN"),
        ({"w": 1 * mV}, "has no unit"),
        ({"w": 2, "bounds": (0, 1)}, "outside its bounds"),
        ({"delay": -1}, "not negative"),
        ({"delay": 2 * ms}, "like dt"),
        ({"equations": "I_post = w * r (summed)"}, "'r_pre' or 'r_post'"),
        ({"equations": "I_post = w * rate_pre (summed)"}, "'A' has no variable 'rate'"),
        ({"equations": "I_post = w * r_pre"}, r"\(summed\)"),
        ({"equations": "y_post = w * r_pre (summed)"}, "plain parameter"),
        ({"equations": "J_post = w * r_pre (summed)"}, "no line 'J : unit'"),
        ({"equations": "I_post = w * mean(r_pre) (summed)"}, "in the population"),
        ({"on_pre": "v += w"}, "spiking"),
        ({"trainable": ["x"]}, "no variable"),
    ],
)
def test_bad_synapses_are_explained(change, words):
    source, target = pair()
    with pytest.raises(rs.RatesimError, match=f"(?s)A_to_B.*{words}"):
        rs.Network(
            source,
            target,
            rs.Synapses(source, target, **{"equations": CURRENT, "w": 1} | change),
            dt=1,
        )


def test_bad_networks_are_explained():
    source, target = pair()
    synapses = rs.Synapses(source, target, CURRENT, w=1)
    for objects, words in (
        ((source, synapses), "'B' that is not in the network"),
        ((source, target, synapses, synapses), "Two objects are named 'A_to_B'"),
        ((source, "B"), "Populations and Synapses"),
    ):
        with pytest.raises(rs.RatesimError, match=words):
            rs.Network(*objects, dt=1)
    target.I = 1
    with pytest.raises(rs.RatesimError, match=r"'B\.I' is set by the sum of its synapses"):
        rs.Network(source, target, synapses, dt=1)
    with pytest.raises(rs.RatesimError, match="Did you mean 'r'"):
        source.R = 1
    assert not hasattr(source, "R")
    with pytest.raises(rs.RatesimError, match="part of every recording"):
        rs.Population(1, "r", name="final")
    for units, words in (([5], "only 5"), ([0.5], "integer"), ([0, 1, 1, 0, 0], "astype")):
        with pytest.raises(rs.RatesimError, match=words):
            recurrent().lesion("P", units)


@pytest.mark.parametrize("method", ["heun", "rk4"])
def test_every_stage_sees_the_same_delayed_values(method, backend):
    cells = rs.Population(2, "dr/dt = 1 \n dtotal/dt = I \n I", name="P")
    delays = np.array([[4, 1], [2, 1]])
    synapses = rs.Synapses(
        cells, cells, "I_post = w * (r_pre - r_post) (summed)", w=1, delay=delays
    )
    rec = rs.Network(cells, synapses, dt=1, method=method).run(8, backend=backend)
    steps = np.arange(8)[:, None, None]
    expected = (np.maximum(steps - delays, 0) - (steps + 0.5)).sum((0, 2))
    np.testing.assert_allclose(rec["final/P"].total, expected)


def test_brians_counts_of_synapses(backend):
    source, target = pair()
    w = scipy.sparse.csr_array([[1, 1, 0], [0, 1, 0]])
    line = "I_post = w * r_pre * N_outgoing / N_incoming + 0 * N (summed)"
    rec = rs.Network(source, target, rs.Synapses(source, target, line, w=w), dt=1).run(
        1, backend=backend
    )
    assert rec["B"].I.values.tolist() == [[2.5, 4]]


def test_one_weight_set_before_the_network_is_built_keeps_the_rule():
    source, target = pair(20, 20)
    synapses = rs.Synapses(source, target, CURRENT, w=rs.connect.fixed_in_degree(3))
    synapses.w = 0.5
    rs.Network(source, target, synapses, dt=1)
    assert synapses.w.data.tolist() == [0.5] * 60


def test_sparse_weights_can_be_edited_in_place_and_copies_keep_theirs():
    w = np.array([[1.0, 0, 2], [0, 3, 0], [4, 0, 5]])
    network = recurrent(3, w=scipy.sparse.csr_array(w))
    twin, matrix = network.copy(), network["P_to_P"].w
    matrix.data[0] = 0
    matrix.eliminate_zeros()
    assert network["P_to_P"].connection.wiring.size == 4
    matrix.data[0] = 7
    with pytest.warns(scipy.sparse.SparseEfficiencyWarning):
        network["P_to_P"].w[1, 0] = 6
    for model, expected in ((network, [[0, 0, 7], [6, 3, 0], [4, 0, 5]]), (twin, w)):
        np.testing.assert_array_equal(model.run(0.1, backend="numpy")["final/P_to_P"].w, expected)


def test_a_lesioned_input_layer_teaches_nothing():
    source, target = pair()
    synapses = rs.Synapses(source, target, "dw/dt = r_pre", w=0)
    network = rs.Network(source, target, synapses, dt=1).lesion("A", [1])
    assert network.run(2, backend="numpy")["final/A_to_B"].w[0].values.tolist() == [2, 0, 6]
