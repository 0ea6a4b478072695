import numpy as np
import pytest
import torch
import xarray as xr
from support import assert_trees_close

import ratesim as rs
from ratesim.backends.cpu.operators import convolution_plans, gemm_programs
from ratesim.backends.cpu.runtime import engine, shortcuts, threads

# source maps, kernel, stride, padding
CASES = [
    ((1, 7, 9), (1, 1, 3, 3), 1, 1),
    ((2, 8, 11), (3, 2, 2, 5), 1, (3, 0)),
    ((1, 9, 10), (1, 1, 3, 2), 2, 0),
    ((3, 21, 18), (20, 3, 5, 4), (2, 3), (1, 2)),
    ((9, 10, 13), (5, 9, 2, 1), (3, 1), 0),
    ((5, 4, 4), (70, 5, 4, 4), 1, 0),
    ((17, 12, 30), (9, 17, 1, 3), (1, 4), 4),
    ((32, 30, 27), (64, 32, 8, 7), 1, (1, 0)),
    ((8, 50, 47), (32, 8, 15, 14), 2, 3),
]


def layers(case, line="w * x_pre"):
    """A convolution from `low` to `high`, its transpose, and torch's version of it."""
    maps, shape, stride, padding = case
    kernel = np.random.default_rng(0).normal(size=shape)

    def convolve(values, weights=kernel):
        return torch.nn.functional.conv2d(values, torch.as_tensor(weights), None, stride, padding)

    low = rs.Population(maps, "x : 1 \n I : 1", name="low")
    high = rs.Population(convolve(torch.zeros(maps).double()).shape, "x : 1 \n I : 1", name="high")
    line = f"I_post = {line} (summed)"
    up = rs.Synapses(low, high, line, w=rs.connect.conv2d(kernel, stride, padding), name="up")
    down = rs.Synapses(high, low, line, w=up.T, name="down")
    return rs.Network(low, high, up, down, dt=1), convolve


def activity(network):
    """Three trials: dense, very sparse and silent. In time, so that no sum is made ahead."""
    rng, inputs = np.random.default_rng(1), {}
    for name, cells in network.populations.items():
        values = rng.normal(size=(3, 1, *cells.shape))
        values[1] *= rng.random(cells.shape) < 0.01
        values[2] = 0
        inputs[f"{name}.x"] = xr.DataArray(values, dims=("trial", "time", *cells.dims))
    return inputs


def expected_sums(convolve, low, high, *weights):
    low = torch.tensor(low, requires_grad=True)
    up = convolve(low, *weights)
    return up.detach().numpy(), torch.autograd.grad(up, low, torch.tensor(high))[0].numpy()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 1e-3)])
def test_convolution_and_its_transpose(case, dtype, tolerance, backend):
    network, convolve = layers(case)
    inputs = activity(network)
    rec = network.run(1, inputs=inputs, backend=backend, dtype=dtype).isel(time=0)
    low, high = (inputs[key].values[:, 0] for key in ("low.x", "high.x"))
    sums = expected_sums(convolve, low, high)
    sizes = expected_sums(convolve, abs(low), abs(high), abs(network["up"].w))
    for name, target, total, size in zip(("up", "down"), ("high", "low"), sums, sizes, strict=True):
        np.testing.assert_allclose(rec[target].I, total, atol=tolerance)
        np.testing.assert_allclose(rec[name].exc, (total + size) / 2, atol=3 * tolerance)
        np.testing.assert_allclose(rec[name].inh, (total - size) / 2, atol=3 * tolerance)
        assert rec[name].exc.min() >= 0 >= rec[name].inh.max()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", ["fourier", "direct", "stamps"])
def test_every_compiled_form_gives_the_same_on_a_team_of_threads(case, form, monkeypatch):
    monkeypatch.setattr(
        gemm_programs, "_fourier_cost", lambda *_: 1e3 if form == "fourier" else 1e99
    )
    if form == "stamps":  # however many units are active, and in several groups of atoms
        for name in ("_PER_WEIGHT", "_PER_ATOM_ROW", "_GROUP_BYTES"):
            monkeypatch.setattr(convolution_plans, name, 1e-6)
    monkeypatch.setattr(convolution_plans, "_recent", {})
    monkeypatch.setattr(engine, "_WORTH_THREADS", 0)
    monkeypatch.setattr(engine, "divide", lambda *_: threads.Division(1, 2, True, 1))
    network, _ = layers(case)
    options = {"inputs": activity(network), "record": ["low.I", "high.I"]}
    assert_trees_close(network.run(1, **options), network.run(1, backend="torch", **options), 1e-10)


def test_large_kernels_take_the_fourier_form(monkeypatch):
    taken = []
    for form in ("_direct", "_fourier"):
        monkeypatch.setattr(gemm_programs, form, lambda *_, form=form: taken.append(form))
    for kernel in ((8, 8, 64, 128), (3, 3, 3, 16)):
        convolution_plans.correlation(np.zeros(kernel), (38, 38), np.dtype("f4"), False)
    assert taken == ["_fourier", "_direct"]


@pytest.mark.parametrize("case", CASES[:4])
def test_terms_that_are_no_products_run_through_a_kernel(case, backend):
    network, convolve = layers(case, "w * (x_pre - x_post)")
    inputs = activity(network)
    rec = network.run(1, inputs=inputs, backend=backend).isel(time=0)
    low, high = (inputs[key].values[:, 0] for key in ("low.x", "high.x"))
    up, down = expected_sums(convolve, low, high)
    all_up, all_down = expected_sums(convolve, np.ones_like(low), np.ones_like(high))
    np.testing.assert_allclose(rec["high"].I, up - high * all_up, atol=1e-10)
    np.testing.assert_allclose(rec["low"].I, down - low * all_down, atol=1e-10)


@pytest.mark.parametrize("case", CASES[:5])
def test_correlate_is_the_gradient_by_the_kernel(case):
    network, convolve = layers(case)
    inputs = activity(network)
    low, high = (inputs[key].isel(time=0) for key in ("low.x", "high.x"))
    kernel = torch.tensor(network["up"].w, requires_grad=True)
    (convolve(torch.tensor(low.values), kernel) * torch.tensor(high.values)).sum().backward()
    np.testing.assert_allclose(network["up"].correlate(low, high), kernel.grad / 3, atol=1e-11)
    np.testing.assert_allclose(network["down"].correlate(high.T, low), kernel.grad / 3, atol=1e-11)


def test_lesions_work_through_a_kernel_and_leave_its_transpose(backend):
    network, convolve = layers(CASES[3])
    inputs = activity(network)
    low, high = (inputs[key].values[:, 0] for key in ("low.x", "high.x"))
    channel = xr.DataArray([False, True, False], dims="channel")
    rec = network.lesion("low", channel).run(1, inputs=inputs, backend=backend).isel(time=0)
    up, down = expected_sums(convolve, low * [[[1]], [[0]], [[1]]], high)
    np.testing.assert_allclose(rec["high"].I, up, atol=1e-10)
    rec = network.lesion("up").run(1, inputs=inputs, backend=backend).isel(time=0)
    assert not rec["high"].I.any()
    np.testing.assert_allclose(rec["low"].I, down, atol=1e-10)


def test_a_wrong_target_shape_is_answered_with_the_right_one():
    low, high = rs.Population((9, 9), "x", name="low"), rs.Population((2, 9, 9), "I", name="high")
    with pytest.raises(rs.RatesimError, match=r"Give it the shape \(2, 4, 4\)"):
        rs.Synapses(
            low, high, "I_post = w * x_pre (summed)", w=rs.connect.conv2d(np.ones((2, 1, 3, 3)), 2)
        )


@pytest.mark.parametrize("stride", [1, 2])
def test_still_images_pass_through_the_compiled_operators_once(stride, monkeypatch):
    monkeypatch.setattr(shortcuts, "_FEWEST_CONVOLVED", 0)
    rng = np.random.default_rng(0)
    kernel, images = rng.normal(size=(9, 3, 4, 4)), rng.normal(size=(2, 3, 12, 14))
    expected = torch.nn.functional.conv2d(torch.tensor(images), torch.tensor(kernel), stride=stride)
    back = torch.nn.functional.conv_transpose2d(expected, torch.tensor(kernel), stride=stride)
    eye = rs.Population(images.shape[1:], "x \n J", name="eye")
    cells = rs.Population(tuple(expected.shape[1:]), "I", name="P")
    wiring = rs.connect.conv2d(kernel, stride=stride)
    up = rs.Synapses(eye, cells, "I_post = w * x_pre (summed)", w=wiring)
    down = rs.Synapses(cells, eye, "J_post = w * I_pre (summed)", w=up.T)
    inputs = {"eye.x": xr.DataArray(images, dims=("trial", "channel", "y", "x"))}
    rec = rs.Network(eye, cells, up, down, dt=1).run(1, inputs=inputs)
    np.testing.assert_allclose(rec["final/P"].I, expected, atol=1e-12)
    np.testing.assert_allclose(rec["final/eye"].J, back, atol=1e-11)
