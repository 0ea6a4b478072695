"""The Bathtub and both PredNets against torch's own recurrent cells."""

import numpy as np
import pytest
import torch
import xarray as xr

import ratesim as rs
from ratesim.models import bathtub, prednet

IMAGES = xr.DataArray(np.random.default_rng(0).random((3, 6, 7)), dims=("trial", "time", "unit"))
BACKENDS = ["numpy", "numba", "torch"]


def with_weights(cell, input_weights, recurrent_weights):
    weights = {"weight_ih": input_weights, "weight_hh": recurrent_weights}
    cell.double().load_state_dict({name: torch.tensor(w) for name, w in weights.items()})
    return cell.requires_grad_(False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bathtub_is_a_rectified_rnn(backend):
    net = bathtub(7, seed=1)
    cell = torch.nn.RNNCell(7, 7, bias=False, nonlinearity="relu")
    cell = with_weights(cell, np.eye(7), net["tub_to_tub"].w)
    tub = net.run(6, inputs={"tub.x": IMAGES}, backend=backend)["tub"]
    rates = None
    for step in range(6):
        rates = cell(torch.tensor(IMAGES.values[:, step]), rates)
        np.testing.assert_allclose(tub.h[:, step], rates, atol=1e-12)
    np.testing.assert_allclose(tub.a, IMAGES + tub.p, atol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["srn", "lstm"])
def test_prednet_is_a_torch_cell_that_feeds_back(kind, backend):
    net = prednet(kind, pixels=7, units=4, seed=1)
    if kind == "srn":
        cell, endings = torch.nn.RNNCell(7, 4, bias=False, nonlinearity="relu"), ["rep"]
    else:
        cell, endings = (
            torch.nn.LSTMCell(7, 4, bias=False),
            ["write", "forget", "candidate", "read"],
        )
    stacked = [np.vstack([net[f"{pre}_to_{end}"].w for end in endings]) for pre in ("error", "rep")]
    cell = with_weights(cell, *stacked)
    rec = net.run(6, inputs={"error.x": IMAGES}, backend=backend)
    state, rates = None, np.zeros((3, 4))
    for step in range(6):
        presynaptic = IMAGES.values[:, step] + rates @ net["rep_to_error"].w.T
        state = cell(torch.tensor(presynaptic).relu(), state)
        rates = (state if kind == "srn" else state[0]).numpy()
        np.testing.assert_allclose(rec["error"].a[:, step], presynaptic, atol=1e-12)
        np.testing.assert_allclose(rec["rep"].r[:, step], rates, atol=1e-12)


def test_weights_start_as_in_the_thesis():
    lstm = prednet("lstm")
    for synapses, shape, limit in [
        (bathtub()["tub_to_tub"], (784, 784), 1 / 28),
        (bathtub(848)["tub_to_tub"], (848, 848), 848**-0.5),
        (lstm["rep_to_error"], (784, 64), 1 / 28),
        (lstm["error_to_forget"], (64, 784), 1 / 8),
    ]:
        assert synapses.w.shape == shape
        assert (synapses.w.min(), synapses.w.max()) == pytest.approx((-limit, limit), rel=1e-3)
    assert (bathtub(5, seed=1)["tub_to_tub"].w != bathtub(5)["tub_to_tub"].w).all()


def test_an_unknown_cell_is_refused():
    with pytest.raises(rs.RatesimError, match="'srn' or 'lstm'"):
        prednet("gru")
