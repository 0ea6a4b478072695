"""Every plot draws its result's numbers into the axes that it is given."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import ratesim as rs
from ratesim import analyses, ms

RUN = {"duration": 20 * ms, "trials": 4, "backend": "numpy"}


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()


@pytest.fixture(scope="module")
def net():
    lines = "dr/dt = (-r + tanh(I + u)) / (5*ms) + 0.1 * xi / sqrt(ms) \n I : 1 \n u : 1"
    sheet = rs.Population((2, 3), lines, name="S")
    rng = np.random.default_rng(0)
    sheet.u = rng.uniform(size=(2, 3))
    loop = rs.Synapses(sheet, sheet, "I_post = w * r_pre (summed)", w=rng.normal(0, 0.5, (6, 6)))
    return rs.Network(sheet, loop, dt=1 * ms)


@pytest.fixture(scope="module")
def rec(net):
    return net.run(record=["S", "S_to_S", "S_to_S.exc_sent", "S_to_S.inh_sent"], **RUN)


def rate(rec):
    return rec["S"].r.mean(["time", "y", "x"])


def line(ax, label):
    return next(line for line in ax.lines if line.get_label().startswith(label))


def test_drive_over_time_and_as_bars(rec, ax):
    drives = analyses.drive(rec, "S")
    assert analyses.plot_drive(drives, ax=ax) is ax
    total = (rec["S"].I + rec["S"].u).mean(["trial", "y", "x"])
    np.testing.assert_allclose(line(ax, "net").get_ydata(), total)
    assert ax.get_xlabel() == "time (ms)"
    analyses.plot_drive(drives.mean("time"), ax=ax)
    assert ax.patches[1].get_height() == pytest.approx(float(rec["S"].u.mean()))


def test_balance_counts_every_unit_and_trial(rec, ax):
    analyses.plot_balance(analyses.balance(analyses.drive(rec, "S")), ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == 24


def test_correlation_energy_sent_and_mean(rec, ax):
    correlation = analyses.ei_correlation(analyses.drive(rec, "S").mean(["y", "x"]))
    analyses.plot_ei_correlation(correlation, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), correlation.correlation.mean("trial"))
    analyses.plot_energy(analyses.energy(rec, "S.r"), "activity", ax=ax)
    np.testing.assert_allclose(line(ax, "S").get_ydata(), abs(rec["S"].r).mean(["trial", "y", "x"]))
    analyses.plot_sent(analyses.sent(rec, "S"), ax=ax)
    assert ax.patches[0].get_data().values.mean() == pytest.approx(float(rec["S_to_S"].exc.mean()))
    first = rec["S"].r.isel(y=0, x=0)
    analyses.plot_mean_interval(analyses.mean_interval(first), label="first", ax=ax)
    np.testing.assert_allclose(line(ax, "first").get_ydata(), first.mean("trial"))


def test_each_sender_is_one_tile_of_its_targets(net, rec, ax):
    mapped = analyses.sent_map(net, rec, "S_to_S")
    analyses.plot_sent_map(mapped, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array()[2:4, 6:9].ravel(), mapped.net[:, 5])


def test_roles_show_every_unit(rec, ax):
    analyses.plot_drive_roles(analyses.drive_roles(analyses.drive(rec, "S")), ax=ax)
    analyses.plot_median_roles(analyses.median_roles(rec["S"].r[:, -1], [0, 0, 1, 1]), ax=ax)
    assert sum(len(dots.get_offsets()) for dots in ax.collections) == 6 + 12


def test_lesion_study_and_dose_response(net, ax):
    study = analyses.lesion_study(net, {"$1 or \\$": ("S", [0])}, rate, controls=3, **RUN)
    analyses.plot_lesion_study(study, ax=ax)
    assert line(ax, "lesion, 95%").get_xdata() == study.effect.values
    np.testing.assert_array_equal(ax.collections[0].get_offsets()[:, 0], study.control_effect[0])
    curve = analyses.dose_response(net, "S", rate, fractions=[0.5, 1], controls=2, **RUN)
    analyses.plot_dose_response(curve, ax=ax)
    np.testing.assert_array_equal(line(ax, "random").get_ydata(), curve.control_mean)
    with pytest.raises(rs.RatesimError, match="Select one value of level"):
        analyses.plot_lesion_study(study * xr.DataArray([1, 2], dims="level"), ax=ax)


def test_lesion_maps(net, ax):
    units = analyses.lesion_map(net, "S", rate, **RUN)
    analyses.plot_lesion_map(units, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), units.effect)
    analyses.plot_lesion_map(analyses.lesion_map(net, None, rate, **RUN), ax=ax)
    assert ax.get_yticklabels()[0].get_text() == "S_to_S"


def test_dynamics(net, rec, ax):
    plane = analyses.phase_plane(net, {"S.r[0]": (-1, 1), "S.r[4]": (-1, 1)}, resolution=9)
    analyses.plot_phase_plane(plane, rec.isel(trial=0), ax=ax)
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), rec["S"].r[0, :, 1, 1])
    point = analyses.stability(net)
    analyses.plot_eigenvalues(point, ax=ax)
    np.testing.assert_array_equal(ax.collections[-1].get_offsets()[:, 0], point.eigenvalues.real)
    exponent = analyses.lyapunov_exponent(net, 20 * ms)
    analyses.plot_lyapunov(exponent, ax=ax)
    assert line(ax, "running").get_ydata()[-1] == pytest.approx(float(exponent.exponent))


def test_a_branch_is_dashed_between_its_folds(ax):
    net = rs.Network(rs.Population(1, "dx/dt = p + x - x**3 \n p : 1", name="P"), dt=0.01)
    analyses.plot_branch(analyses.fixed_point_branch(net, "P.p", -1, 1, step=0.1), ax=ax)
    np.testing.assert_allclose(
        line(ax, "not stable").get_ydata()[[0, -1]], [-(3**-0.5), 3**-0.5], rtol=1e-6
    )
