import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from support import recurrent

import ratesim as rs

DRIVEN = "dr/dt = (-r + tanh(I + drive * cos(t) + mean(r))) / tau \n I \n drive"


@pytest.mark.parametrize(
    ("method", "order"), [("euler", 1), ("exponential_euler", 1), ("heun", 2), ("rk4", 4)]
)
def test_measured_order_on_a_coupled_driven_plastic_network(method, order, backend):
    line = "I_post = w * r_pre (summed) \n dw/dt = r_pre * r_post - w"
    model = recurrent(cell=DRIVEN, line=line)
    drive, initial = model["P"].drive, np.concatenate([model["P"].r, model["P_to_P"].w.ravel()])

    def field(t, y):
        r, w = y[:5], y[5:].reshape(5, 5)
        return np.concatenate(
            [-r + np.tanh(w @ r + drive * np.cos(t) + r.mean()), (np.outer(r, r) - w).ravel()]
        )

    exact = scipy.integrate.solve_ivp(field, (0, 2), initial, "DOP853", rtol=1e-13, atol=1e-13).y[
        :5, -1
    ]
    errors = []
    for dt in (0.05, 0.025):
        rec = recurrent(cell=DRIVEN, line=line, dt=dt, method=method).run(
            2, backend=backend, record=[]
        )
        errors.append(np.abs(rec["final/P"].r - exact).max())
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.1)


def test_a_linear_network_follows_the_matrix_exponential(backend):
    network = recurrent(cell="dr/dt = -r + I \n I \n drive", dt=0.01, method="rk4")
    exact = scipy.linalg.expm(network["P_to_P"].w - np.eye(5)) @ network["P"].r
    np.testing.assert_allclose(network.run(1, backend=backend)["final/P"].r, exact, atol=1e-9)


def test_exponential_euler_is_exact_and_stable_for_a_stiff_linear_unit(backend):
    text = "dv/dt = (leak + g * (1 - v)) / 0.01 \n leak = -v \n g : 1 \n dclock/dt = 1"
    cells = rs.Population(3, text, name="P")
    cells.g = g = np.array([0.5, 3, -1])
    rec = rs.Network(cells, dt=0.05, method="exponential_euler").run(0.1, backend=backend)[
        "final/P"
    ]
    np.testing.assert_allclose(
        rec.v[:2], (g / (1 + g + 1e-300) * (1 - np.exp(-10 * (1 + g))))[:2], rtol=1e-13
    )
    np.testing.assert_allclose([rec.v[2], rec.clock[0]], [-10, 0.1], rtol=1e-13)


def test_samples_hold_the_state_at_their_time_and_what_follows_from_it(backend):
    network = recurrent(method="heun")
    rec = network.run(0.4, backend=backend)
    np.testing.assert_array_equal(rec["P"].time, [0, 0.1, 0.2, 0.3])
    np.testing.assert_array_equal(rec["P"].r.sel(time=0), network["P"].r)
    np.testing.assert_allclose(rec["P"].I, rec["P"].r.values @ network["P_to_P"].w.T, atol=1e-15)
    np.testing.assert_array_equal(rec["final/P"].I, rec["P"].I.sel(time=0.3))
    np.testing.assert_array_equal(
        rec["final/P"].r, network.run(0.5, backend=backend)["P"].r.sel(time=0.4)
    )


def test_constant_over_dt_is_held_through_the_stages(backend):
    text = "dx/dt = held \n dy/dt = free \n held = t : 1 (constant over dt) \n free = t"
    final = rs.Network(rs.Population(1, text, name="P"), dt=1, method="rk4").run(
        2, backend=backend
    )["final/P"]
    np.testing.assert_allclose([final.x[0], final.y[0]], [1, 2])
