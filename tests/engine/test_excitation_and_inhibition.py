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
