"""Convolutions with every option, and pooling, against torch's own functions."""

import numpy as np
import pytest
import torch
import xarray as xr
from engine.test_adjoint_against_autograd import assert_agree, both_ways
from support import assert_trees_close
from torch.nn import functional

import ratesim as rs
from ratesim import RatesimError, connect

LINE = "I_post = w * r_pre (summed)"
SPLIT = ["exc", "inh", "exc_sent", "inh_sent"]
RECORD = ["A.I", "B.I", *(f"{name}.{part}" for name in ("up", "down") for part in SPLIT)]


def both_directions(x, z, rule, line=LINE, **options):
    """A holds x and sends it up through the rule. B holds z and sends it down its transpose."""
    a, b = (rs.Population(v.shape, "r \n I", name=name) for name, v in (("A", x), ("B", z)))
    a.r, b.r = x, z
    up = rs.Synapses(a, b, line, w=rule, name="up", effect=1, **options)
    return rs.Network(a, b, up, rs.Synapses(b, a, line, w=up.T, name="down", effect=1), dt=1)


def random_convolution(seed):
    """The rule, its input, and the same map as a function of torch's."""
    rng = np.random.default_rng(seed)
    count, groups = 1 + seed % 2, int(rng.choice([1, 1, 2, 6]))
    padding = [tuple(rng.integers(0, 3, count).tolist()), "same", "valid"][seed % 3]
    options = {
        "stride": 1 if padding == "same" else tuple(rng.integers(1, 4, count).tolist()),
        "dilation": tuple(rng.integers(1, 4, count).tolist()),
        "padding_mode": str(rng.choice(["zeros", "circular", "circular", "reflect", "replicate"])),
        "padding": padding,
        "groups": groups,
    }
    channels = (groups * rng.choice([1, 3, 8], 2)).tolist()
    layer = [torch.nn.Conv1d, torch.nn.Conv2d][count - 1](
        *channels, rng.integers(1, 5, count).tolist(), bias=False, dtype=torch.float64, **options
    )
    layer.requires_grad_(False).weight.copy_(torch.tensor(rng.normal(size=layer.weight.shape)))
    rule = [connect.conv1d, connect.conv2d][count - 1](layer.weight.numpy(), **options)
    return rule, rng.normal(size=(channels[0], *rng.integers(10, 13, count))), layer


def network_for(rule, x, layer, line=LINE, **options):
    z = np.random.default_rng(1).normal(size=layer(torch.tensor(x)).shape)
    return both_directions(x, z, rule, line, **options), z


def check_both_directions(rule, x, layer, backend):
    net, z = network_for(rule, x, layer)
    up, down = torch.autograd.functional.vjp(layer, torch.tensor(x), torch.tensor(z))
    rec = net.run(1, record=["A.I", "B.I"], backend=backend).isel(time=0)
    np.testing.assert_allclose(rec["B"].I, up, atol=1e-11)
    np.testing.assert_allclose(rec["A"].I, down, atol=1e-11)


def pooling(name, size, stride):
    x = np.random.default_rng(0).integers(-4, 3, (2, 7, 6)) / 2  # with many ties
    function = getattr(functional, name)
    return getattr(connect, name)(size, stride), x, lambda x: function(x, size, stride)


POOLS = [pooling(n, *a) for n in ("max_pool2d", "avg_pool2d") for a in [(2, None), ((3, 2), 1)]]
GROUPED = (
    connect.conv1d(
        k := np.random.default_rng(0).normal(size=(16, 2, 2)), 1, "same", 3, 8, "circular"
    ),
    np.random.default_rng(1).normal(size=(16, 5)),
    lambda x: functional.conv1d(
        functional.pad(x, (1, 2), "circular"), torch.tensor(k), dilation=3, groups=8
    ),
)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions_and_their_transposes(seed):
    check_both_directions(*random_convolution(seed), "torch" if seed % 5 == 0 else "numpy")


@pytest.mark.parametrize("backend", ["numba", "numpy", "torch"])
@pytest.mark.parametrize("case", [GROUPED, *POOLS])
def test_every_backend(case, backend):
    check_both_directions(*case, backend)


def test_max_unpooling_is_torchs():
    rule, x, layer = POOLS[0]
    net, z = network_for(rule, x, layer)
    winners = functional.max_pool2d(torch.tensor(x), 2, return_indices=True)[1]
    expected = functional.max_unpool2d(torch.tensor(z), winners, 2, output_size=x.shape[1:])
    np.testing.assert_array_equal(net.run(1, backend="numpy")["A"].I[0], expected)


def test_the_transposed_rule_upsamples():
    z = np.arange(12.0).reshape(2, 2, 3)
    net = both_directions(z, np.zeros((2, 4, 6)), connect.avg_pool2d(2, weight=1).T)
    y = net.run(1, backend="numpy")["B"].I[0]
    np.testing.assert_array_equal(y, z.repeat(2, 1).repeat(2, 2))


def as_matrix(net, layer):
    x, z = net["A"].r, net["B"].r
    return torch.autograd.functional.jacobian(layer, torch.tensor(x)).reshape(z.size, -1).numpy()


@pytest.mark.parametrize(
    ("case", "line"),
    [
        *((case, "I_post = -2 * w * r_pre (summed)") for case in (GROUPED, *POOLS)),
        *((case, "I_post = w * tanh(r_pre - r_post) (summed)") for case in (GROUPED, POOLS[3])),
    ],
)
def test_the_split_and_any_summand_are_those_of_the_matrix(case, line):
    net, z = network_for(*case, line)
    matrix = both_directions(case[1], z, as_matrix(net, case[2]), line)
    assert_trees_close(
        *(n.run(1, record=RECORD, backend="numpy").drop_nodes("final") for n in (net, matrix)),
        1e-11,
    )


@pytest.mark.parametrize("case", [GROUPED, POOLS[1]])
def test_compiled_gradients(case):
    net, _ = network_for(*case, trainable=True)
    rng = np.random.default_rng(0)
    arrays = {f"{name}.r": rng.normal(size=(3, 2, *net[name].shape)) for name in "AB"}
    assert_agree(*both_ways(net, 2, arrays, ["A.I", "B.I"]))


def test_the_kernels_gradient_and_hebbian_term_are_torchs():
    rule, x, layer = random_convolution(3)
    net, z = network_for(rule, x, layer, trainable=True)
    module = net.to_torch(backend="torch")
    (module(1, record=["B.I"])["B.I"] * torch.tensor(z)).sum().backward()
    (layer.requires_grad_()(torch.tensor(x)) * torch.tensor(z)).sum().backward()
    (kernel,) = module.parameters()
    np.testing.assert_allclose(kernel.grad, layer.weight.grad, atol=1e-11)
    np.testing.assert_allclose(net["up"].correlate(x, z), layer.weight.grad, atol=1e-11)


def test_kernels_are_swept():
    net, _ = network_for(*GROUPED)
    dims = ("trial", "post_channel", "pre_channel", "kernel_x")
    kernels = xr.DataArray(np.stack([k, -3 * k]), dims=dims)
    y = net.run(1, inputs={"up.w": kernels}, record=["B.I"], backend="numpy")["B"].I.isel(time=0)
    np.testing.assert_allclose(y[1], -3 * GROUPED[2](torch.tensor(GROUPED[1])), atol=1e-11)


def test_files_and_fingerprints(tmp_path):
    cases = [GROUPED, *POOLS, *map(random_convolution, range(4))]
    nets = [network_for(*case)[0] for case in cases]
    nets.append(both_directions(np.ones((1, 2)), np.ones((2, 4)), connect.avg_pool2d(2).T))
    for number, net in enumerate(nets):
        net.save(tmp_path / f"{number}.nc")
        loaded = rs.load(tmp_path / f"{number}.nc")
        assert str(loaded) == str(net)
        assert rs.storage.fingerprint(loaded) == rs.storage.fingerprint(net)
        assert_trees_close(*(n.run(1, record=["B.I"], backend="numpy") for n in (loaded, net)))
    x = np.ones(5)
    rings = [connect.conv1d(x, padding="same", padding_mode=m) for m in ("zeros", "circular")]
    assert len({rs.storage.fingerprint(both_directions(x, x, ring)) for ring in rings}) == 2
    assert "25 synapses, convolution by a 1 x 1 x 5 kernel" in str(both_directions(x, x, rings[1]))
    assert "max pooling over 2 x 2" in str(nets[1])


def test_dales_law_follows_the_groups():
    signs = np.array([[1], [-1]]) * np.ones((2, 3))
    cells = rs.Population((2, 3), "r \n I", name="A", sign=signs)
    rs.Synapses(cells, cells, LINE, w=connect.conv1d([[[1]], [[-1]]], groups=2), effect=1)
    with pytest.raises(RatesimError, match="Dale's law"):
        rs.Synapses(cells, cells, LINE, w=connect.conv1d([[[-1]], [[1]]], groups=2), effect=1)


ONES = np.ones((2, 2, 3, 3))


@pytest.mark.parametrize(
    ("rule", "line", "cause"),
    [
        (connect.conv2d(ONES, 2, "same"), LINE, "stride of 1"),
        (connect.conv2d(ONES, padding="full"), LINE, "'same', 'valid'"),
        (connect.conv2d(ONES, padding_mode="wrap"), LINE, "padding_mode"),
        (connect.conv2d(ONES, groups=3), LINE, "divides"),
        (connect.conv2d(ONES, groups=2), LINE, r"\(2, 1, height, width\)"),
        (connect.conv2d(ONES, padding=2, dilation=2), LINE, r"shape \(2, 4, 4\)\.$"),
        (connect.conv1d(ONES[0]), LINE, r"\(channel, x\)"),
        (connect.max_pool2d(3), LINE, r"shape \(2, 1, 1\)"),
        (connect.max_pool2d(2), "I_post = w * (r_pre - r_post) (summed)", "must have the form"),
        (connect.avg_pool2d(2), f"{LINE} \n dw/dt = -w", "cannot have a learning rule"),
        (connect.avg_pool2d(2), f"{LINE} \n dg/dt = -g", "is a pooling"),
    ],
)
def test_bad_use_names_the_cause(rule, line, cause):
    with pytest.raises(RatesimError, match=cause):
        both_directions(np.ones((2, 4, 4)), np.ones((2, 2, 2)), rule, line)
