"""The Bathtub and both PredNets against torch's own recurrent cells."""

import numpy as np
import pytest
import torch
import xarray as xr

import ratesim as rs
from ratesim.data import panning_movies
from ratesim.models import bathtub, convolutional_bathtub, hierarchical_bathtub, prednet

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


def test_areas_are_one_rnn_without_the_blocks_that_skip_an_area():
    net = hierarchical_bathtub((7, 3, 2), seed=1)
    names = ["area1", "area2", "area3"]
    blocks = [[f"{pre}_to_{post}" for pre in names] for post in names]
    assert len(net.synapses) == 7
    absent = {"area3_to_area1": np.zeros((7, 2)), "area1_to_area3": np.zeros((2, 7))}
    weights = np.block([[absent[n] if n in absent else net[n].w for n in row] for row in blocks])
    assert 0.9 < abs(weights).max() * 12**0.5 < 1
    cell = torch.nn.RNNCell(7, 12, bias=False, nonlinearity="relu")
    cell = with_weights(cell, np.eye(12, 7), weights)
    rec = net.run(6, inputs={"area1.x": IMAGES}, backend="numpy")
    rates = None
    for step in range(6):
        rates = cell(torch.tensor(IMAGES.values[:, step]), rates)
        np.testing.assert_allclose(np.hstack([rec[n].h[:, step] for n in names]), rates, atol=1e-12)


def test_the_convolutional_bathtub_is_torchs_convolution():
    net = convolutional_bathtub((3, 4, 6), kernel=5, seed=1)
    movies = panning_movies(
        np.random.default_rng(0).random((1, 1, 9, 9)), 2, (4, 6), length=4, channels=3
    )
    tub = net.run(4, inputs={"tub.x": movies}, backend="numpy")["tub"]
    rates, kernel = torch.zeros(2, 3, 4, 6).double(), torch.tensor(net["tub_to_tub"].w)
    for step in range(4):
        rates = (
            torch.tensor(movies.values[:, step]) + torch.conv2d(rates, kernel, padding=2)
        ).relu()
        np.testing.assert_allclose(tub.h[:, step], rates, atol=1e-12)
    np.testing.assert_array_equal(tub.x_, movies)


def test_a_signed_bathtub_starts_in_balance_and_keeps_its_signs():
    sign = np.where(np.arange(200) % 5, 1, -1)
    net = bathtub(200, sign=sign)
    weights = net["tub_to_tub"].w
    assert (np.sign(weights) == sign).all()
    assert abs(weights.sum()) < 0.02 * abs(weights).sum()
    module = net.to_torch(backend="torch")
    module["tub_to_tub.w"].data -= 0.005
    moved = module.to_network()["tub_to_tub"].w
    np.testing.assert_allclose(moved, sign * (sign * (weights - 0.005)).clip(min=0), atol=1e-7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bathtub(4, sign=[1, -1]), "sign"),
        (lambda: hierarchical_bathtub(3), "units of each area"),
        (lambda: hierarchical_bathtub((4, 0)), "positive"),
        (lambda: convolutional_bathtub((8, 8)), "channel, y, x"),
        (lambda: convolutional_bathtub(kernel=4), "odd"),
    ],
)
def test_bad_sizes_are_refused(build, message):
    with pytest.raises(rs.RatesimError, match=message):
        build()
