"""Calls of the torch module that hand on their state, against one long call."""

import numpy as np
import pytest
import torch
import xarray as xr
from support import CURRENT, recurrent

import ratesim as rs

BACKENDS = pytest.mark.parametrize("backend", ["numba", "torch"])


def remembering():
    """With noise, the time, a memory, delays, plastic weights and a lesion that begins late."""
    rng = np.random.default_rng(0)
    cell = "dr/dt = -r + y + 0.1 * xi \n y = tanh(I + x + sin(t) + prev(y) / 2) \n I \n x"
    cells = rs.Population(4, cell, name="P", trainable=["r"])
    cells.r = rng.normal(size=4)
    w, delay = rng.normal(size=(2, 4, 4)), rng.integers(0, 12, (4, 4)) / 10
    slow = rs.Synapses(cells, cells, CURRENT, w=w[0], delay=delay, trainable=True, name="slow")
    rule = f"{CURRENT} \n dw/dt = r_pre * r_post"
    hebb = rs.Synapses(cells, cells, rule, w=w[1], trainable=True, name="hebb")
    mask = xr.DataArray([[True, False, False, False]], {"time": [1.2]}, ("time", "unit"))
    return rs.Network(cells, slow, hebb, dt=0.1, method="euler").lesion("P", mask)


def in_pieces(module, x, cut=lambda state: state):
    pieces, state = [], None
    for piece in x.split([7, 1, 12], 1):
        outputs = module(piece.shape[1], {"P.x": piece}, ["P.r", "final"], seed=1, state=state)
        pieces.append(outputs["P.r"])
        state = cut(outputs["final"])
    return torch.cat(pieces, 1), state


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("recompute", [None, 3, 9])
def test_samples_and_window_means_are_those_of_a_run(average, recompute):
    net, options = remembering(), {"seed": 1, "average": average}
    expected = net.run(2.0, every=0.4, record=["P.r"], backend="numpy", **options)["P"].r
    module, options = net.to_torch("float64", backend="torch"), options | {"every": 4}
    first = module(8 if average else 7, {}, ["P.r", "final"], recompute=recompute, **options)
    state = first["final"]
    rest = module(20 - state.step, {}, ["P.r"], recompute=recompute, state=state, **options)
    found = torch.cat([first["P.r"], rest["P.r"]], 1)
    np.testing.assert_allclose(found.detach()[0], expected, atol=1e-12)
    windows = module(20, {}, ["P.r"], seed=1)["P.r"].unflatten(1, (5, 4))
    by_hand = windows.mean(2) if average else windows[:, :, 0]
    gradients = [torch.autograd.grad(y.square().sum(), module["slow.w"]) for y in (found, by_hand)]
    torch.testing.assert_close(*gradients)


def test_training_on_window_means(tmp_path):
    net, path = recurrent(trainable=True), tmp_path / "training.nc"
    options = {"steps": 8, "every": 4, "dtype": "float64", "checkpoint": path}

    def loss(outputs):
        return outputs["P.r"][:, -1].sum()

    history = rs.train(net, [{}], loss, average=True, **options)[1]
    assert history.loss[0] == pytest.approx(net.run(0.8, backend="numpy")["P"].r[4:].sum() / 4)
    with pytest.raises(rs.RatesimError, match="another average"):
        rs.train(net, [{}], loss, epochs=2, **options)


def test_window_means_need_whole_windows():
    module = recurrent().to_torch(backend="torch")
    with pytest.raises(rs.RatesimError, match="not whole windows"):
        module(10, every=4, average=True)
    with pytest.raises(rs.RatesimError, match="counts steps"):
        module(10, every=2 * rs.ms)


def drive():
    return torch.linspace(-2, 2, 240, dtype=torch.float64).sin().reshape(3, 20, 4).requires_grad_()


@BACKENDS
def test_values_and_gradients_are_those_of_one_call(backend):
    module, x = remembering().to_torch(backend=backend), drive()
    whole = module(20, {"P.x": x}, ["P.r", "final"], seed=1)
    rates, state = in_pieces(module, x)
    assert (state.step, list(state)) == (20, ["P.r", "hebb.w"])
    torch.testing.assert_close(rates, whole["P.r"], rtol=0, atol=1e-13)
    torch.testing.assert_close(state["hebb.w"], whole["final"]["hebb.w"], rtol=0, atol=1e-13)
    joined, single = (
        torch.autograd.grad(r.square().sum(), [x, *module.parameters()])
        for r in (rates, whole["P.r"])
    )
    torch.testing.assert_close(joined, single, rtol=1e-11, atol=1e-13)


def test_the_final_state_is_that_of_a_run():
    network, x = remembering(), drive().detach()
    given = xr.DataArray(x.numpy(), dims=("trial", "time", "unit"))
    final = network.run(2.0, inputs={"P.x": given}, seed=1, backend="numpy")["final"]
    state = in_pieces(network.to_torch(), x)[1]
    np.testing.assert_allclose(state["P.r"].detach(), final["P"]["r"], atol=1e-12)


@BACKENDS
def test_detach_cuts_the_gradient(backend):
    module, x = remembering().to_torch(backend=backend), drive()
    rates, _ = in_pieces(module, x, lambda state: state.detach())
    rates[:, 8:].sum().backward()
    assert not x.grad[:, :8].any()
    assert x.grad[:, 8:-1].all()


def test_an_input_wins_and_a_stimulus_keeps_its_time():
    module = recurrent().to_torch()
    pulse = rs.data.pulse(0.6, 0.2, 3.0)
    first = module(5, {"P.drive": pulse}, ["final"])["final"]
    second = module(5, {"P.drive": pulse}, ["P.drive"], state=first)["P.drive"]
    assert second[0, :, 0].tolist() == [0, 3, 3, 0, 0]
    kicked = module(1, {"P.r": first["P.r"] + 1}, ["P.r"], state=first)["P.r"]
    torch.testing.assert_close(kicked[:, 0], first["P.r"] + 1)


def test_weights_that_were_plastic_hold_their_last_values():
    module = remembering().to_torch(backend="torch")
    state = in_pieces(module, drive())[1]
    frozen = module(3, record=["hebb.w", "final"], state=state, plastic=False)
    torch.testing.assert_close(frozen["hebb.w"][:, -1], state["hebb.w"])
    thawed = module(1, record=["hebb.w"], state=frozen["final"])
    torch.testing.assert_close(thawed["hebb.w"][:, 0], state["hebb.w"])


def test_a_state_that_does_not_fit_is_refused():
    module = recurrent().to_torch(backend="torch")
    state = module(2, record="final", trials=3)["final"]
    assert state.map(lambda values: values[:2])["P.r"].shape == (2, 5)
    with pytest.raises(rs.RatesimError, match="another network"):
        recurrent(6).to_torch()(2, state=state)
    with pytest.raises(rs.RatesimError, match="number of trials"):
        module(2, trials=2, state=state)
    with pytest.raises(rs.RatesimError, match="earlier call"):
        module(2, state={"P.r": state["P.r"]})
