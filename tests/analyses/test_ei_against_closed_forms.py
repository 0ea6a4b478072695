"""Drive, balance, correlation, energy, sending and roles, against arithmetic done in NumPy."""

import numpy as np
import pytest
import xarray as xr
from scipy import signal, sparse, stats

import ratesim as rs
from ratesim import analyses

RNG = np.random.default_rng(0)
W, V = RNG.normal(size=(6, 6)), RNG.uniform(size=(6, 2))
X = xr.DataArray(RNG.normal(size=(5, 4, 2, 3)), dims=("trial", "time", "y", "x"))
GAINS = xr.DataArray([1.0, 2.0], coords={"gain": [1.0, 2.0]})
SENT = [f"{name}.{sign}_sent" for name in ("S_to_S", "S_to_I") for sign in ("exc", "inh")]


def sheet_network():
    """A sheet with signed rates, a subtracted input and a gain that is no input."""
    lines = "a = p - q + x \n h = tanh(gain * a) \n x : 1 \n p : 1 \n q : 1 \n gain : 1"
    sheet = rs.Population((2, 3), lines, name="S")
    pool = rs.Population(2, "r = relu(u) \n u : 1", name="I")
    return rs.Network(
        sheet,
        pool,
        rs.Synapses(sheet, sheet, "p_post = w * prev(h_pre) (summed)", w=W),
        rs.Synapses(sheet, pool, "u_post = w * prev(h_pre) (summed)", w=V.T),
        rs.Synapses(pool, sheet, "q_post = w * r_pre (summed)", w=V),
        dt=1,
    )


def run(net, **options):
    return net.run(4, inputs={"S.x": X, "S.gain": GAINS}, backend="numpy", **options)


@pytest.fixture(scope="module")
def net():
    return sheet_network()


@pytest.fixture(scope="module")
def rec(net):
    return run(net, record=["S", "I", "S_to_S", "S_to_I", "I_to_S", *SENT])


def flat(values):
    values = values.transpose("gain", "trial", "time", ...).values
    return values.reshape(*values.shape[:3], -1)


def test_sources_add_up_to_the_preactivation(rec):
    drives = analyses.drive(rec, "S")
    assert list(drives.source) == ["S_to_S", "I_to_S", "x"]
    assert list(drives.external) == [False, False, True]
    np.testing.assert_allclose(flat(drives.net.sum("source")), flat(rec["S"].a), atol=1e-12)
    assert not drives.exc.sel(source="I_to_S").any()
    assert (drives.inh.sel(source="x") == X.clip(max=0)).all()
    assert list(analyses.drive(rec, "S", target="q", external=[]).source) == ["I_to_S"]


def test_a_lazily_opened_file_and_a_selection_give_the_same(rec, tmp_path):
    rec.to_netcdf(tmp_path / "run.nc")
    with xr.open_datatree(tmp_path / "run.nc") as lazy:
        for analysis in (analyses.drive, analyses.sent):
            xr.testing.assert_allclose(analysis(lazy, "S"), analysis(rec, "S"))
        last = analyses.drive(lazy.isel(time=-1), "S")
        xr.testing.assert_allclose(analyses.energy(lazy, "S.h"), analyses.energy(rec, "S.h"))
    xr.testing.assert_allclose(last, analyses.drive(rec, "S").isel(time=-1))


def test_a_source_that_was_not_recorded_is_never_left_out_silently(net):
    with pytest.raises(rs.RatesimError, match="I_to_S"):
        analyses.drive(run(net, record=["S", "S_to_S"]), "S")
    with pytest.raises(rs.RatesimError, match=r"S\.x"):
        analyses.drive(run(net, record=["S.a", "S_to_S", "I_to_S"]), "S")


def test_correlation_finds_the_lag_of_inhibition():
    noise = signal.lfilter([1], [1, -0.8], np.random.default_rng(1).normal(size=(2, 403))) + 20
    noise[1] = 0.3
    time = xr.Variable("time", 0.5 * np.arange(400), {"units": "ms"})
    signs = {"exc": (("unit", "time"), noise[:, 3:]), "inh": (("unit", "time"), -noise[:, :-3])}
    result = analyses.ei_correlation(xr.Dataset(signs, {"time": time}), 0.004 * rs.second)
    assert (result.lag.max(), result.peak_lag[0], result.peak_lag.units) == (4, 1.5, "ms")
    assert result.peak[0] == pytest.approx(1)
    assert result.at_zero[0] == pytest.approx(stats.pearsonr(noise[0, 3:], noise[0, :-3])[0])
    assert result.isel(unit=1).to_dataarray().isnull().all()


def test_energy(rec):
    h, r = flat(rec["S"].h), flat(rec["I"].r)
    result = analyses.energy(rec, ["S.h", "I.r"]).transpose(..., "gain", "trial", "time")
    onto_sheet = np.abs(h[:, :, :-1]) @ np.abs(W).T + r[:, :, 1:] @ V.T
    np.testing.assert_allclose(result.transmission[0, :, :, 1:], onto_sheet.mean(-1))
    np.testing.assert_allclose(result.mean_activity, np.abs(np.concatenate([h, r], -1)).mean(-1))


def test_sent_and_its_map_split_each_synapse_by_sign(net, rec):
    each = W * flat(rec["S"].h)[:, :, 2, None, :]
    mapped = analyses.sent_map(net, rec.isel(time=2), "S_to_S")
    np.testing.assert_allclose(mapped.exc, each.clip(min=0).mean(1), atol=1e-14)
    np.testing.assert_allclose(mapped.inh, each.clip(max=0).mean(1), atol=1e-14)
    total = analyses.sent(rec, "S").inh_sent.sel(projection="S_to_S")
    np.testing.assert_allclose(flat(total)[:, :, 3], each.clip(max=0).sum(-2), atol=1e-14)


def test_the_map_of_a_lesioned_network_adds_up_to_what_arrived(net):
    mask = xr.DataArray([False, True], coords={"time": [0, 2]}) & (X[0, 0] > 0)
    lesioned = net.lesion("S", mask).lesion("I", [0])
    rec = run(lesioned)
    mapped = analyses.sent_map(lesioned, rec, "I_to_S", over=[]).inh.sum("pre")
    np.testing.assert_allclose(flat(mapped), flat(rec["I_to_S"].inh), atol=1e-14)
    mapped = analyses.sent_map(lesioned, rec, "S_to_I").net.sum("post")
    kept = rec["S"].h.where((rec["S"].time < 2) | (X[0, 0] <= 0), 0)
    np.testing.assert_allclose(mapped, flat(kept).mean((1, 2)) * V.sum(1), atol=1e-14)


@pytest.mark.parametrize("name", ["kernel", "back", "part"])
def test_maps_of_kernels_transposes_and_subgroups_add_up_to_what_arrived(name):
    low = rs.Population((2, 5, 5), "r : 1 \n I : 1", name="low")
    high = rs.Population((3, 3, 3), "r : 1 \n I : 1", name="high")
    rng = np.random.default_rng(2)
    low.r, high.r = rng.normal(size=low.shape), rng.normal(size=high.shape)
    line = "I_post = w * r_pre (summed)"
    rule = rs.connect.conv2d(rng.normal(size=(3, 2, 3, 3)), stride=2, padding=1)
    kernel = rs.Synapses(low, high, line, w=rule, name="kernel", effect=-1)
    back = rs.Synapses(high, low, line, w=kernel.T, name="back", effect=1)
    few = sparse.random_array((18, 25), density=0.3, rng=rng)
    part = rs.Synapses(low[1:], high[1:], line, w=few, name="part", effect=-1)
    net = rs.Network(low, high, kernel, back, part, dt=1)
    rec = net.run(1, backend="numpy")
    mapped = analyses.sent_map(net, rec, name).exc.sum("pre")
    np.testing.assert_allclose(mapped, rec[name].exc.values.ravel(), atol=1e-12)


def test_drive_roles_follow_algorithm_1(rec):
    drives = analyses.drive(rec, "S").isel(time=-1)
    roles = analyses.drive_roles(drives)
    last = rec["S"].to_dataset().isel(time=-1)
    feedback = (last.p - last.q).clip(min=0).mean("trial")
    given = X[:, -1].clip(min=0).mean("trial")
    np.testing.assert_allclose(roles.feedback, feedback, atol=1e-14)
    assert (roles.feedback_driven == (feedback > given)).all()
    assert 0 < roles.feedback_driven.mean() < 1
    assert (analyses.drive_roles(drives, measure="exc").feedback > roles.feedback).all()


def test_median_roles_use_the_spread_of_trials_on_a_normal_scale():
    quantiles = stats.norm.ppf((np.arange(200) + 0.5) / 200)
    shifts = np.array([[0, 2.5, 2.7, 0, 0], [0, 0, 0, -2.7, 0]])
    values = (shifts[:, None] + quantiles[:, None] * [1, 1, 1, 1, 0]).reshape(400, 5)
    roles = analyses.median_roles(
        xr.DataArray(values, dims=("trial", "unit")), np.repeat(["cat", "dog"], 200)
    )
    assert roles.predictive.values.tolist() == [False, False, True, True, False]
    assert roles.selective.sel(label="dog").values.tolist() == [False, False, False, True, False]


def test_energy_gives_the_activity_of_cells_whose_inputs_have_no_one_effect():
    lstm = rs.models.prednet("lstm", pixels=5, units=3)
    rec = lstm.run(4, inputs={"error.x": np.arange(5.0)}, backend="numpy")
    with pytest.warns(UserWarning, match="error_to_forget.*effect="):
        result = analyses.energy(rec, ["error.a", "rep.r"])
    assert set(result.data_vars) == {"activity", "mean_activity"}
    both = np.hstack([rec["error"].a, rec["rep"].r])
    np.testing.assert_allclose(result.mean_activity, abs(both).mean(axis=1))
