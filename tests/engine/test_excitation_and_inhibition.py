import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import ratesim as rs

RNG = np.random.default_rng(0)
W = RNG.normal(size=(40, 30)) * (RNG.random((40, 30)) < 0.7)
RATES, GAINS = RNG.normal(size=(6, 1, 30)), RNG.normal(size=40)


@pytest.mark.parametrize("storage", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("trials", [1, 6])
@pytest.mark.parametrize(
    ("reader", "effect", "summand", "terms"),
    [
        ("I", 1, "w * r_pre", lambda r: W * r),
        ("1 - I", -1, "w * r_pre * g_post", lambda r: W * r * GAINS[:, None]),
        ("-2 * I", -1, "w * (r_pre - g_post)", lambda r: W * (r - GAINS[:, None])),
    ],
)
def test_parts_are_the_signed_terms_even_for_negative_rates(
    storage, trials, reader, effect, summand, terms, backend
):
    source = rs.Population(30, "r", name="A")
    target = rs.Population(40, f"y = {reader} \n I \n g", name="B")
    target.g = GAINS
    network = rs.Network(
        source,
        target,
        rs.Synapses(source, target, f"I_post = {summand} (summed)", w=storage(W)),
        dt=1,
    )
    inputs = {"A.r": xr.DataArray(RATES[:trials], dims=("trial", "time", "unit"))}
    record = ["A_to_B.exc_sent", "A_to_B.inh_sent", "B", "A_to_B"]
    rec = network.run(1, inputs=inputs, record=record, backend=backend).isel(time=0)
    signed = effect * terms(RATES[:trials])
    for name, part in (("exc", np.maximum(signed, 0)), ("inh", np.minimum(signed, 0))):
        np.testing.assert_allclose(rec["A_to_B"][name], part.sum(2), atol=1e-13)
        np.testing.assert_allclose(rec["A_to_B"][f"{name}_sent"], part.sum(1), atol=1e-13)
    np.testing.assert_allclose(rec["B"].I, effect * signed.sum(2), atol=1e-13)
    assert rec["A_to_B"].attrs["effect"] == effect
    assert rec["A_to_B"].exc_sent.dims == ("trial", "pre_unit")


def effect_of(equations, **options):
    cells = rs.Population(
        1, f"{equations} \n I : 1 \n J : 1", name="P", params={"minus": -2, "c": 1}
    )
    synapses = rs.Synapses(cells, cells, "I_post = w * prev(J_pre) (summed)", w=1, **options)
    return rs.Network(cells, synapses, dt=1).effect("P_to_P")


@pytest.mark.parametrize(
    ("equations", "effect"),
    [
        ("dr/dt = -r + relu(J + I)", 1),
        ("dr/dt = -r + relu(J - I)", -1),
        ("dr/dt = -(r - (J - c * I)) / 3", -1),
        ("dr/dt = -r + J / (c + I)", -1),
        ("dr/dt = -r + (c + I)**-2", -1),
        ("dr/dt = -r + 1 / (1 + exp(-4 * (I - J)))", 1),
        ("dr/dt = -r + (1 - r) * sigmoid(J - I)", -1),
        ("dr/dt = -r + -0.5 * -I", 1),
        ("dr/dt = -r + minus * I", -1),
        ("dr/dt = -r + (1 - c) * I", 1),
        ("dr/dt = -r + where(I < 0, 0, I)", 1),
        ("dr/dt = -r + relu(J - inhibition) \n inhibition = c * I", -1),
        ("a = J + I \n on = relu(a) \n off = relu(-a)", 1),
        ("e = J - I \n loss = e**2", -1),
        ("y = 1", 1),
    ],
)
def test_effect_is_read_off_the_equations(equations, effect):
    assert effect_of(equations) == effect
    assert effect_of(equations, effect=-effect) == -effect


@pytest.mark.parametrize(
    "equations",
    [
        "dv/dt = -v + I * (c - v)",
        "dv/dt = -v - (v - 1) * c * (I + J)",
        "dv/dt = g * force \n g = c * I \n force = c - v",
        "dv/dt = I * force \n force = (c - v) / 2",
        "dv/dt = -v + I / (1 + I)",
        "dv/dt = I \n du/dt = -I",
    ],
)
def test_an_effect_that_cannot_be_told_is_asked_for(equations):
    with pytest.raises(rs.RatesimError, match=r"(?s)In 'P'.*'P_to_P' effect=\+1 or effect=-1"):
        effect_of(equations)
    assert effect_of(equations, effect=-1) == -1
