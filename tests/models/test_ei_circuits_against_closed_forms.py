import numpy as np
import pytest
import xarray as xr
from scipy import integrate, special
from support import sweep

import ratesim as rs
from ratesim import Hz, analyses, data, models, ms


def hopf_point(w_ee, w_ei=10, w_ie=12):
    """The drive at which the Jacobian's trace is zero, and the frequency there in rad/ms."""
    e = (1 - np.sqrt(1 - 8 / w_ee)) / 2
    i = special.expit(w_ie * e - 4)
    determinant = w_ei * w_ie * e * (1 - e) * i * (1 - i) - 1
    return special.logit(e) - w_ee * e + w_ei * i, np.sqrt(determinant) / 10


@pytest.mark.parametrize("w_ee", [10.0, 12.0])
def test_wilson_cowan_oscillates_from_the_analytic_hopf_point(w_ee):
    onset, frequency = hopf_point(w_ee)
    drives = sweep("drive", onset + np.array([-0.02, 0.01, 0.02]))
    rec = models.wilson_cowan(w_ee=w_ee).run(
        20 * rs.second, inputs={"E.drive": drives}, record=["E.r"], every=1 * ms
    )
    late = rec["E"].r.sel(time=slice(18_000, None), unit=0).values
    below, near, further = np.ptp(late, axis=1)
    earlier = rec["E"].r.sel(time=slice(8000, 10_000), unit=0).values
    assert below < np.ptp(earlier[0]) / 2  # it dies away
    assert further / near == pytest.approx(np.sqrt(2), rel=0.03)  # a supercritical bifurcation
    upward = np.flatnonzero(np.diff(np.sign(late[1] - late[1].mean())) > 0)
    assert 2 * np.pi / np.diff(upward).mean() == pytest.approx(frequency, rel=0.02)


def test_continuation_finds_the_same_hopf_point():
    branch = analyses.fixed_point_branch(models.wilson_cowan(), "E.drive", -4, 0)
    assert list(branch.bifurcation_kind.values) == ["hopf"]
    found = branch.bifurcation_parameter.item(), branch.bifurcation_frequency.item()
    assert found == pytest.approx(hopf_point(12), abs=1e-6)


@pytest.mark.parametrize(("w_ee", "paradoxical"), [(2.0, True), (1.2, True), (0.8, False)])
def test_the_response_is_paradoxical_just_when_inhibition_stabilizes(w_ee, paradoxical):
    net = models.inhibition_stabilized(w_ee=w_ee)
    drives = sweep("drive", [10.0, 12.0]).assign_attrs(units="Hz")
    rest = net.settle(inputs={"I.drive": drives}, tol=1e-9, max_steps=50_000, backend="numba")
    expected = np.linalg.solve(np.eye(2) - [[w_ee, -2], [2.5, -1]], [[20, 20], [10, 12]])
    np.testing.assert_allclose([rest[name].r.sel(unit=0) for name in "EI"], expected, rtol=1e-8)
    assert (rest["I"].r.diff("drive").item() < 0) == paradoxical
    assert analyses.inhibition_stabilization(net).inhibition_stabilized.item() == paradoxical


def bump(centre):
    orientation = sweep("orientation", np.arange(0.0, 180, 3))
    return np.exp(-0.5 * (((orientation - centre + 90) % 180 - 90) / 30) ** 2)


def test_summation_is_supralinear_and_then_sublinear():
    shapes = xr.concat([bump(45), bump(135), bump(45) + bump(135)], "shown")
    drive = shapes.assign_coords(shown=["a", "b", "both"]) * sweep("contrast", [0.01, 2, 4, 20, 50])
    rest = models.supralinear().settle(
        inputs={"E.drive": drive, "I.drive": drive}, tol=1e-10, max_steps=20_000
    )
    total = rest["E"].r.sum("orientation")
    ratio = (total.sel(shown="both") / total.sel(shown=["a", "b"]).sum("shown")).values
    alone = ((shapes[2] ** 2).sum() / (shapes[:2] ** 2).sum()).item()  # the power law, unconnected
    assert ratio[0] == pytest.approx(alone, rel=1e-3)
    assert (ratio[:3] > 1.1).all()
    assert (ratio[3:] < 0.8).all()


def test_the_supralinear_ring_settles_where_scipy_does():
    angle = np.arange(0.0, 180, 3)
    gap = np.abs(angle[:, None] - angle)
    profile = 3 * np.exp(-(np.minimum(gap, 180 - gap) ** 2) / (2 * 32**2))
    w, drive = np.kron([[0.044, -0.023], [0.042, -0.018]], profile), 30 * bump(45)

    def slope(_, r):
        target = 0.04 * np.maximum(w @ r + np.tile(drive.values, 2), 0) ** 2
        return (target - r) / np.repeat([20, 10], 60)

    expected = integrate.solve_ivp(slope, (0, 1500), np.zeros(120), rtol=1e-9, atol=1e-9).y[:, -1]
    inputs = {"E.drive": drive, "I.drive": drive}
    rest = models.supralinear().settle(inputs=inputs, tol=1e-8, max_steps=20_000)
    np.testing.assert_allclose(np.append(rest["E"].r, rest["I"].r), expected, atol=1e-5)


TYPES = ["E", "PV", "SOM", "VIP"]
SIGNED = np.array([[0.8, -1, -1, 0], [1, -1, -0.5, 0], [0.8, 0, 0, -0.6], [0.5, 0, -0.4, 0]])


def drive_vip(net):
    more = data.step(1500 * ms, 3 * Hz, baseline=3 * Hz)
    return net.run(3000 * ms, inputs={"VIP.drive": more}, every=10 * ms).sel(time=[1490, 2990])


def test_driving_vip_disinhibits_e_by_the_linear_response():
    rec = drive_vip(models.interneuron_circuit())
    rates = np.array([rec[name].r.sel(unit=0) for name in TYPES])
    expected = np.linalg.solve(np.eye(4) - SIGNED, [[15, 15], [12, 12], [5, 5], [3, 6]])
    np.testing.assert_allclose(rates, expected, rtol=1e-6)
    assert list(np.sign(np.diff(rates).ravel())) == [1, 1, -1, 1]

    for row, target in enumerate(TYPES):
        drives = analyses.drive(rec, target).sel(unit=0)
        for column in np.flatnonzero(SIGNED[row]):
            part = drives.sel(source=f"{TYPES[column]}_to_{target}")
            active, silent = (part.exc, part.inh) if column == 0 else (part.inh, part.exc)
            np.testing.assert_allclose(active, SIGNED[row, column] * rates[column])
            assert not silent.any()


def test_the_disinhibition_passes_through_som():
    rec = drive_vip(models.interneuron_circuit().lesion("VIP_to_SOM"))
    assert abs(rec["E"].r.diff("time").item()) < 1e-6


def test_weights_are_positive_and_a_wrong_one_is_refused():
    assert all(s.w.min() > 0 for s in models.interneuron_circuit().synapses.values())
    assert models.interneuron_circuit({("PV", "VIP"): 0.2}).effect("PV_to_VIP") == -1
    with pytest.raises(rs.RatesimError, match="Dale"):
        models.interneuron_circuit({("PV", "E"): -1})
    with pytest.raises(rs.RatesimError, match="SST"):
        models.interneuron_circuit({("SST", "E"): 1})
