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
