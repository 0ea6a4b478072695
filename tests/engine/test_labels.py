"""Labelled, masked and repeated values reach their own unit or synapse, or are refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from support import CURRENT

import ratesim as rs
from ratesim import analyses, data, models, ms

NAMES = ["a", "b", "c"]
W = np.arange(9.0).reshape(3, 3)
TABLE = pd.DataFrame(W, NAMES, NAMES)
SERIES = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
FORMATS = Path(__file__).with_name("formats")


def areas(labels=NAMES, **options):
    coords = {} if labels is None else {"unit": labels}
    return rs.Population(3, "r : 1 \n I : 1", name="P", coords=coords, **options)


def loop(line=CURRENT, cells=None, **options):
    cells = cells or areas()
    return rs.Network(cells, rs.Synapses(cells, cells, line, name="S", **options), dt=1 * ms)


def run(net, steps=1, **inputs):
    inputs = {key.replace("_", "."): value for key, value in inputs.items()}
    return net.run(steps * ms, inputs=inputs, backend="numpy")["P"]


@pytest.mark.parametrize("values", [SERIES, SERIES.rename_axis("unit").to_xarray()])
def test_values_of_units_follow_their_labels(values):
    cells = areas(params={"g": values}, sign=(values > 2) * 2 - 1)
    cells[1:].r = values[[0, 2]] if isinstance(values, xr.DataArray) else values[["c", "b"]]
    assert (list(cells.g), list(cells.r), list(cells.sign)) == ([1, 2, 3], [0, 2, 3], [-1, -1, 1])
    net = loop(w=rs.connect.one_to_one(values))
    np.testing.assert_array_equal(run(net.lesion("P", values > 2), P_r=values).I, [[1, 4, 0]])
    np.testing.assert_array_equal(net["S"].correlate(values, values).diagonal(), [1, 4, 9])
    curve = analyses.dose_response(
        net, "P", lambda rec: rec["P"].I.sum(), 1 * ms, fractions=[0.34], rank_by=values,
        controls=0, inputs={"P.r": 1}, backend="numpy",
    )  # fmt: skip
    assert curve.effect == -3


def test_series_without_labels_with_other_labels_and_with_a_unit():
    tau = SERIES.astype("Float64")
    tau.attrs["units"] = "ms"
    cells = areas(params={"tau": tau, "g": pd.Series([4, 5, 6], [0, 2, 5])})
    assert (list(cells.tau.m_as(ms)), list(cells.g)) == ([1, 2, 3], [4, 5, 6])
    with pytest.raises(rs.RatesimError, match="other labels"):
        cells.r = SERIES.rename({"a": "z"})
    numbered = areas(None)
    numbered[1:].r = pd.Series({2: 7.0, 1: 5.0})
    assert list(numbered.r) == [0, 5, 7]


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index([0, 1, 2], name="time"),
        pd.Index([0, 0.001, 0.002], name="Time (s)"),
        pd.to_timedelta([0, 1, 2], "ms"),
    ],
)
def test_a_table_over_time_is_an_input(index):
    table = pd.DataFrame(W, index, NAMES)[["c", "a", "b"]]
    np.testing.assert_array_equal(run(loop(w=1), 3, P_r=table).r, W)
    np.testing.assert_array_equal(loop(w=1).to_torch()(3, {"P.r": table})["P.r"][0], W)


def test_a_table_over_trials_is_swept():
    table = pd.DataFrame(W, columns=NAMES).rename_axis("trial")[["c", "a", "b"]]
    options = {"workers": 1, "part_size": 1, "backend": "numpy", "progress": False}
    rec = rs.sweep(loop(w=1), 1 * ms, inputs={"P.r": table}, **options)
    np.testing.assert_array_equal(rec["P"].r.squeeze(), W)


def test_a_table_of_weights_is_not_turned_by_guess():
    shuffled = TABLE.iloc[[2, 0, 1], [1, 0, 2]]
    stated = shuffled.T.rename_axis(index="source", columns="target")
    for w in (TABLE, pd.DataFrame(W), shuffled.rename_axis("post"), stated, xr.DataArray(stated)):
        np.testing.assert_array_equal(loop(w=w)["S"].w, W)
        np.testing.assert_array_equal(models.hopf_connectome(TABLE)["tracts_x"].w[0, 2], 0.25)
    np.testing.assert_array_equal(run(loop(w=1), P_r=1, S_w=stated).I, [W.sum(axis=1)])
    np.testing.assert_array_equal(loop(w=(TABLE + TABLE.T).iloc[::-1])["S"].w, W + W.T)
    with pytest.raises(rs.RatesimError, match="index='post', columns='pre'"):
        loop(w=shuffled)
    others = areas(list("xyz"))
    across = rs.Synapses(areas(), others, CURRENT, w=pd.DataFrame(W.T, NAMES, list("xyz")))
    np.testing.assert_array_equal(across.w, W)


@pytest.mark.parametrize("labels", [NAMES, None])
def test_delays_stay_on_their_tracts(labels):
    w = xr.DataArray(W, {"post": NAMES, "pre": NAMES})
    delay = data.conduction_delays(3 * w[::-1, [1, 0, 2]].T, speed=3)
    np.testing.assert_allclose(loop(cells=areas(labels), w=w, delay=delay)["S"].delay.m, W)
    np.testing.assert_allclose(models.hopf_connectome(w, 1 * ms + delay)["tracts_x"].delay.m, W + 1)
    numbered = data.conduction_delays(w.assign_coords(post=range(3), pre=range(3)), speed=1)
    np.testing.assert_allclose(loop(cells=areas(labels), w=W, delay=numbered)["S"].delay.m, W)


def test_nothing_is_read_through_a_mask():
    masked = np.ma.masked_greater(W, 5)
    w = loop(w=masked)["S"].w
    assert (w.nnz, w.sum()) == (6, 15)
    for use in (
        lambda: loop(w=1, delay=ms * masked),
        lambda: loop(w=list(masked)),
        lambda: areas(params={"g": masked[2]}),
        lambda: areas(sign=np.ma.masked_less([1, 1, -1], 0)),
        lambda: run(loop(w=1), P_r=masked[2]),
        lambda: loop(w=1).lesion("P", masked[2] > 0),
    ):
        with pytest.raises(rs.RatesimError, match="masked"):
            use()


def test_repeated_sparse_entries_add_only_where_that_is_right():
    twice = scipy.sparse.coo_array(([1, 4], ([1, 1], [0, 0])), shape=(3, 3))
    assert run(loop(w=twice), P_r=1).I.sum() == 5
    for use in (
        lambda: loop(w=twice, delay=twice * ms),
        lambda: loop("I_post = w * g * r_pre (summed)", w=1, params={"g": twice}),
        lambda: loop("I_post = tanh(w * r_pre) (summed)", w=twice),
        lambda: loop(f"{CURRENT} \n dw/dt = r_pre / ms", w=twice),
    ):
        with pytest.raises(rs.RatesimError, match="more than once"):
            use()


def test_weights_that_nothing_reads_can_only_say_which_synapses_exist():
    line = "I_post = r_pre (summed)"
    for w, count in ((1, 9), (rs.connect.one_to_one(), 3), (scipy.sparse.eye_array(3), 3)):
        assert run(loop(line, w=w), P_r=1).I.sum() == count
    for use in (
        lambda: loop(line, w=W),
        lambda: loop(line, w=np.eye(3)),
        lambda: loop(line, w=1, trainable=True),
        lambda: run(loop(line, w=1), S_w=W),
    ):
        with pytest.raises(rs.RatesimError, match="reads w"):
            use()


def test_delays_may_not_all_round_to_nothing():
    with pytest.raises(rs.RatesimError, match=r"delay.*dt = 1 ms"):
        loop(w=1, delay=W / 100 * ms)
    for delay in (0 * ms, W / 10 * ms):
        assert run(loop(w=1, delay=delay), P_r=1).I.sum() == 9


def test_a_saved_network_with_idle_weights_and_delays_still_runs():
    assert run(rs.load(FORMATS / "v1/idle_network.nc"), P_r=1).I.sum() == 9


def test_the_classes_of_trials_follow_their_labels():
    values = xr.DataArray([1.0, 1, 5, 5], {"trial": [0, 1, 2, 3]})
    classes = pd.Series({2: "high", 0: "low", 3: "high", 1: "low"})
    assert analyses.median_roles(values, classes)["median"].sel(label="high") == 5


def test_a_state_for_an_analysis_follows_its_labels():
    net = rs.Network(rs.Population(3, "dr/dt = r**2 / 2", name="P", coords={"unit": NAMES}), dt=0.1)
    np.testing.assert_allclose(np.diag(analyses.jacobian(net, {"P.r": SERIES})), [1, 2, 3])


def test_a_simulator_takes_labelled_values():
    sim = loop(w=1).simulator(backend="numpy")
    sim["P.r"] = SERIES
    np.testing.assert_array_equal(sim["P.r"], [1, 2, 3])
