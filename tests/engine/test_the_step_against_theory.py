"""With no method named, the dynamics come out right, or the step is refused."""

import numpy as np
import pytest
import xarray as xr
from support import recurrent, sweep

import ratesim as rs
from ratesim import data, ms


@pytest.mark.parametrize(
    ("cell", "method"),
    [
        ("dr/dt = -r + tanh(1 - r)", "euler"),
        ("ds/dt = 1 - s \n dr/dt = -r + relu(s) + 0.3 * xi", "euler"),
        ("dr/dt = -r + (1 - r) * sigmoid(noise) \n noise = xi", "euler"),
        ("dx/dt = y \n dy/dt = -x - y", "rk4"),
        ("dr/dt = -r + u \n u = relu(1 - a) \n da/dt = r - a", "rk4"),
        ("dx/dt = y \n dy/dt = -x - y + xi", "heun"),
        ("dx/dt = x * xi", "heun"),
        ("dx/dt = -x + size * noise \n size = sqrt(abs(x)) \n noise = 2 * xi_1", "heun"),
    ],
)
def test_the_method_follows_from_the_equations(cell, method, tmp_path):
    net = rs.Network(rs.Population(1, cell, name="P"), dt=0.01)
    assert net.method == net.run(0.02, backend="numpy").attrs["method"] == method
    net.save(tmp_path / "net.nc")
    assert not rs.load(tmp_path / "net.nc").method_is_named


@pytest.mark.parametrize(("method", "mean"), [(None, np.exp(0.5)), ("euler", 1)])
def test_multiplicative_noise_is_stratonovichs_unless_euler_is_named(method, mean):
    cells = rs.Population(20_000, "dx/dt = x * xi", name="P")
    cells.x = 1
    final = rs.Network(cells, dt=0.01, method=method).run(1.0, record=[])["final/P"]
    assert final.x.mean() == pytest.approx(mean, rel=0.05)


def test_an_oscillator_within_a_cell_keeps_its_amplitude():
    cell = rs.Population(1, "dx/dt = y \n dy/dt = -x", name="P")
    cell.x = 1
    x = rs.Network(cell, dt=0.1).run(100)["P"].x
    np.testing.assert_allclose(x.squeeze(), np.cos(x.time), atol=1e-3)


def pair(coupling, dt, n=1, noise=0, method=None):
    """Its eigenvalues are -0.1 +- i sqrt(coupling^2 - 4) / 10 per ms, so it comes to rest."""
    cell = f"dr/dt = (-r + relu(I + drive)) / (10*ms) + {noise} * xi / sqrt(ms) \n I \n drive"
    E, I = (
        rs.Population(n, cell if noise else cell.replace("+ 0 * xi / sqrt(ms)", ""), name=name)
        for name in "EI"
    )
    E.drive = 10
    wiring = [(E, E, 2.0), (E, I, coupling), (I, E, -coupling), (I, I, -2.0)]
    line = "I_post = w * r_pre (summed)"
    synapses = [rs.Synapses(a, b, line, w=w / n) for a, b, w in wiring]
    return rs.Network(E, I, *synapses, dt=dt * ms, method=method)


@pytest.mark.parametrize(
    ("coupling", "dt", "n", "noise"),
    [(6, 1, 1, 0), (5, 1, 1, 0), (8, 0.5, 1, 0), (20, 0.1, 1, 0), (6, 1, 300, 0), (6, 1, 40, 0.05)],
)
def test_a_step_that_keeps_a_damped_pair_oscillating_is_refused(coupling, dt, n, noise, backend):
    def swing(method):
        rec = pair(coupling, dt, n, noise, method).run(600 * ms, record=["E.r"], backend=backend)
        return rec["E"].r.sel(time=slice(400, None)).mean("unit").std()

    with pytest.raises(rs.RatesimError, match=r"dt = .* too long"):
        swing(None)
    if backend == "numba":
        assert swing("euler") > 3 * swing("heun")


def test_a_simulator_and_a_batch_are_checked_too():
    sim = pair(6, 1).simulator()
    with pytest.raises(rs.RatesimError, match="dt"):  # noqa: PT012
        for _ in range(2000):
            sim.step()
    weights = {"I_to_E.w": sweep("w", [-1.0, -2.0, -6.0])}
    with pytest.raises(rs.RatesimError, match=r"w=-6"):
        pair(6, 1).run(600 * ms, inputs=weights)


def test_a_step_longer_than_a_time_constant_is_refused():
    cell = rs.Population(1, "dr/dt = (1 - r) / (0.6*ms)", name="P")
    with pytest.raises(rs.RatesimError, match="overshoots"):
        rs.Network(cell, dt=1 * ms).run(50 * ms)


@pytest.mark.parametrize("seed", range(12))
def test_ordinary_networks_keep_eulers_numbers(seed):
    rng = np.random.default_rng(seed)
    n, gain, dt = rng.choice([3, 20, 200]), rng.uniform(0.5, 2.5), rng.choice([0.01, 0.05, 0.1])
    transfer, noise = rng.choice(["tanh", "sigmoid"]), "+ 0.1 * xi" * (seed % 2)
    cell = f"dr/dt = -r + {transfer}(I + drive) {noise} \n I \n drive"
    w = rng.normal(0, gain / np.sqrt(n), (n, n))
    chosen, named = (recurrent(int(n), w=w, cell=cell, dt=dt, method=m) for m in (None, "euler"))
    xr.testing.assert_equal(chosen.run(1500 * dt)["P"].r, named.run(1500 * dt)["P"].r)


def test_a_trained_network_is_the_map_that_was_trained():
    trained = pair(6, 1).to_torch().to_network()
    assert trained.run(600 * ms)["E"].r[-100:].std() > 0.1


def test_a_copy_may_have_another_step_or_method():
    mask = xr.DataArray(np.arange(10) >= 5, dims="time")
    net = recurrent(delay=0.2).lesion("P_to_P", mask)
    fine = net.copy(dt=0.05, method="heun")
    assert (fine.dt, fine.method, net.dt, net.method) == (0.05, "heun", 0.1, "euler")
    np.testing.assert_array_equal(fine["P_to_P"].w, net["P_to_P"].w)
    assert (fine.run(1)["P"].I == 0).all("unit").idxmax("time") == 0.5
    with pytest.raises(rs.RatesimError, match="Unknown method"):
        net.copy(method="rk5")


def test_check_step_gives_eulers_known_error():
    cell = rs.Population(1, "dr/dt = (drive - r) / (10*ms) \n drive", name="P")
    cell.r = 1
    result = rs.check_step(rs.Network(cell, dt=1 * ms), 50 * ms)
    k = np.arange(50)
    assert result.error.sel(variable="P.r") == pytest.approx(abs(0.9**k - 0.95 ** (2 * k)).max())
    assert result.error.sel(variable="P.drive") == 0


def test_check_step_follows_one_path_of_the_noise_and_the_inputs():
    lines = "dx/dt = xi / sqrt(ms) + (drive + z) / ms \n z = randn() \n drive"
    net = rs.Network(rs.Population(3, lines, name="P"), dt=1 * ms)
    for drive in (xr.DataArray(np.arange(30.0), dims="time"), data.pulse(5 * ms, 9 * ms)):
        assert rs.check_step(net, 30 * ms, inputs={"P.drive": drive}, trials=2).error.max() < 1e-12
    with pytest.raises(rs.RatesimError, match="counts steps"):
        rs.check_step(rs.Network(rs.Population(1, "x = prev(x)", name="P"), dt=1), 3)


def dayan_abbott(tau_i, dt=1.0, method=None):
    """Their excitatory-inhibitory pair, whose rest is stable while tau_i is under 40 ms."""
    cell = "dr/dt = (-r + relu(I + drive)) / tau \n I \n drive"
    E, I = (
        rs.Population(1, cell, name=name, params={"tau": tau * ms})
        for name, tau in (("E", 10), ("I", tau_i))
    )
    E.drive, I.drive, E.r, I.r = 10, -10, 30, 20
    wiring = [(E, E, 1.25), (E, I, 1.0), (I, E, -1.0)]
    synapses = [rs.Synapses(a, b, "I_post = w * r_pre (summed)", w=w) for a, b, w in wiring]
    return rs.Network(E, I, *synapses, dt=dt * ms, method=method)


def two_units(w, dt, transfer="", method=None):
    cells = rs.Population(2, f"dr/dt = -r + {transfer}(I) \n I", name="E")
    cells.r = [0.3, 0]
    loop = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=np.array(w, float))
    return rs.Network(cells, loop, dt=dt, method=method)


def amplitude_error(net, steps, **options):
    """The largest change that Euler makes in any quarter of a run, over the amplitude so far."""

    def amplitudes(method):
        rec = net.copy(method=method).run(steps * net.dt, record=["E.r"], **options)
        return np.ptp(rec["E"].r.values[:, 0].reshape(4, -1), axis=1)

    own, exact = amplitudes("euler"), amplitudes("rk4")
    return (abs(own - exact) / np.maximum.accumulate(np.maximum(own, exact))).max()


ROTATION = [[1, -0.1], [0.1, 1]]
SPOILT = {
    "tau_i = 36": (lambda: dayan_abbott(36), 2000),
    "tau_i = 38": (lambda: dayan_abbott(38), 2000),
    "tau_i = 39.8, finely": (lambda: dayan_abbott(39.8, 0.1), 200_000),
    "rotation": (lambda: two_units(ROTATION, 0.5), 1000),
    "slow rotation": (lambda: two_units(ROTATION, 0.05), 100_000),
    "saturating": (lambda: two_units([[1.96, -2], [2, 0]], 0.3, "tanh"), 1000),
}
SOUND = {
    "tau_i = 30": (lambda: dayan_abbott(30), 2000),
    "tau_i = 50": (lambda: dayan_abbott(50), 2000),
    "tau_i = 38, finely": (lambda: dayan_abbott(38, 0.1), 20_000),
    "tau_i = 50, finely": (lambda: dayan_abbott(50, 0.1), 200_000),
    "brief rotation": (lambda: two_units(ROTATION, 0.1), 2000),
    "limit cycle": (lambda: two_units([[2.5, -2], [2, 0]], 0.02, "tanh"), 100_000),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_slow_oscillation_that_the_step_feeds_is_refused(name):
    net, steps = SPOILT[name][0](), SPOILT[name][1]
    assert amplitude_error(net, steps) > 0.25
    with pytest.raises(rs.RatesimError, match=r"dt = .* too long"):
        net.run(steps * net.dt, record=[])


@pytest.mark.parametrize("name", SOUND)
def test_an_oscillation_that_the_step_hardly_changes_runs(name):
    net, steps = SOUND[name][0](), SOUND[name][1]
    assert amplitude_error(net, steps) < 0.25
    net.run(steps * net.dt, record=[])


def test_the_one_element_near_the_bifurcation_is_found():
    with pytest.raises(rs.RatesimError, match="tau=38"):
        dayan_abbott(30).run(2000 * ms, inputs={"I.tau": sweep("tau", [20, 30, 38, 60]) * ms})


@pytest.mark.parametrize("course", ["pulse", "samples", "bump"])
def test_an_oscillation_that_lasts_only_during_a_stimulus_is_refused(course):
    net, steps = pair(6, 1), np.arange(1000)
    net["E"].drive = 0
    drive = {
        "pulse": data.pulse(200 * ms, 400 * ms, amplitude=10),
        "samples": xr.DataArray(10.0 * (abs(steps - 400) < 200), dims="time"),
        "bump": xr.DataArray(np.maximum(10 - ((steps - 400) / 60) ** 2, 0), dims="time"),
    }[course]
    with pytest.raises(rs.RatesimError, match="too long"):
        net.run(1000 * ms, inputs={"E.drive": drive})


@pytest.mark.parametrize("way", ["switched off", "recorded", "written at each step"])
def test_a_simulator_is_checked_after_writes(way):
    sim = pair(6, 1).simulator(inputs={"E.drive": 0})
    sim.step(2000)
    sim["E.drive"] = 10
    sim.step(200)
    with pytest.raises(rs.RatesimError, match="too long"):  # noqa: PT012
        if way == "recorded":
            sim.recording()
        for _ in range(1 if way == "switched off" else 3000):
            sim["E.drive"] = 0 if way == "switched off" else 10
            sim.step()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n", "size"), [(15, 0.1), (15, 1.0), (18, 0.01)])
def test_a_winner_take_all_that_swings_back_once_runs(n, size, seed):
    rng = np.random.default_rng(seed)
    net = recurrent(
        n, w=np.eye(n) - 1, cell="dr/dt = -r + relu(I + drive) \n I \n drive", method=None
    )
    net["P"].r, net["P"].drive = size * rng.random(n), 1 + 0.2 * rng.random(n)
    own, exact = (x.run(100)["final/P"].r for x in (net, net.copy(dt=0.01, method="rk4")))
    np.testing.assert_allclose(own, exact, atol=0.02)


def test_inhibition_that_zigzags_for_ever_is_refused():
    net = recurrent(
        30, w=-np.ones((30, 30)), cell="dr/dt = -r + relu(I + 1) \n I \n drive", method=None
    )
    with pytest.raises(rs.RatesimError, match="too long"):
        net.run(100)


def test_a_simulator_is_judged_by_the_steps_that_it_has_taken():
    sim = two_units(ROTATION, 0.1).simulator()
    sim.step(1000)
    sim.recording()
    sim.step(20_000)
    with pytest.raises(rs.RatesimError, match="too long"):
        sim.recording()
    late = dayan_abbott(39.8, 0.1).simulator(inputs={"E.drive": data.step(5 * ms, 10.5)})
    late.step(1000)
