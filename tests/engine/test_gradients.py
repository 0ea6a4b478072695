import numpy as np
import pytest
import torch
import xarray as xr
from engine.random_networks import random_network
from support import CURRENT, recurrent

import ratesim as rs
from ratesim import ms


def as_function(module, steps, record=None, **options):
    """The module as a function of an input and of all its parameters, and those arguments."""
    names = [name for name, _ in module.named_parameters()]

    def function(drive, *parameters):
        given = dict(zip(names, parameters, strict=True))
        outputs = torch.func.functional_call(
            module, given, (steps, {options["key"]: drive}, record, 7), options.get("extra")
        )
        return torch.cat([tensor.flatten() for tensor in outputs.values()])

    drive = torch.randn(
        2, steps, *options["shape"], dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    return function, [
        tensor.detach().clone().requires_grad_() for tensor in (drive, *module.parameters())
    ]


@pytest.mark.parametrize("method", ["euler", "heun", "rk4", "exponential_euler"])
@pytest.mark.parametrize("recompute", [None, 2])
def test_gradcheck_through_delays_noise_plasticity_and_the_signed_parts(method, recompute):
    rng = np.random.default_rng(0)
    noise = "+ 0.1 * r * xi" if method in ("euler", "heun") else ""
    cell = f"dr/dt = (-r + tanh(I - J + drive + bias + mean(r))) / tau {noise}"
    cell += "\n I \n J \n drive \n bias"
    cells = rs.Population(4, cell, name="P", params={"tau": 1.5}, trainable=["tau", "bias", "r"])
    cells.r = rng.normal(size=4)
    lags = rng.integers(0, 3, (4, 4)) / 2
    dense = rs.Synapses(
        cells, cells, CURRENT, w=rng.normal(size=(4, 4)), trainable=True, name="dense", delay=0.5
    )
    tied = rs.Synapses(
        cells,
        cells,
        "J_post = g * w * prev(r_pre) (summed)",
        w=dense.T,
        params={"g": 0.4},
        trainable=["g"],
        name="tied",
    )
    lines = "I_post = w * sin(r_pre - r_post / 2) (summed) \n dw/dt = r_pre * r_post"
    plastic = rs.Synapses(
        cells, cells, lines, w=rs.connect.random(0.6, 0.3), delay=lags, trainable=True
    )
    module = (
        rs.Network(cells, dense, tied, plastic, dt=0.5, method=method).lesion("P", [2]).to_torch()
    )
    record = ["P.r", "dense", "tied", "P_to_P", "dense.exc_sent", "P_to_P.w"]
    function, arguments = as_function(
        module, 5, record, key="P.drive", shape=(4,), extra={"recompute": recompute}
    )
    assert len(arguments) == 7
    assert torch.autograd.gradcheck(function, arguments, fast_mode=True)


def test_gradcheck_through_a_kernel_and_its_transpose():
    low = rs.Population((2, 6, 5), "e = drive - I \n I \n drive", name="low")
    high = rs.Population((3, 3, 2), "dr/dt = tanh(I) \n I", name="high")
    high.r = 0.3
    kernel = rs.connect.conv2d(np.random.default_rng(0).normal(size=(3, 2, 3, 2)), 2, (1, 0))
    up = rs.Synapses(low, high, "I_post = w * e_pre (summed)", w=kernel, trainable=True)
    module = rs.Network(low, high, up, rs.Synapses(high, low, CURRENT, w=up.T), dt=0.3).to_torch()
    assert module["low_to_high.w"].shape == (3, 2, 3, 2)
    assert torch.autograd.gradcheck(
        *as_function(module, 3, key="low.drive", shape=(2, 6, 5)), fast_mode=True
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_large_network_has_the_gradients_of_hand_written_torch(dtype):
    w = np.random.default_rng(0).normal(size=(130, 130)) / 12
    module = recurrent(130, w=w, trainable=True).to_torch(dtype)
    drive = torch.randn(
        3, 40, 130, dtype=dtype, generator=torch.Generator().manual_seed(0), requires_grad=True
    )

    def by_hand(weights):
        r, rates = torch.tensor(recurrent(130)["P"].r, dtype=dtype).expand(3, -1), []
        for step in range(40):
            rates.append(r)
            r = r + 0.1 * (torch.tanh(r @ weights.T + drive[:, step]) - r)
        return torch.stack(rates, 1)

    def derivatives(rates, weights):
        torch.autograd.grad(rates.sum(), drive, retain_graph=True)  # must leave nothing behind
        first = torch.autograd.grad(
            rates[:, :21].square().mean(), [weights, drive], retain_graph=True
        )
        (slope,) = torch.autograd.grad(rates.square().sum(), drive, create_graph=True)
        return rates, *first, *torch.autograd.grad(slope.square().mean(), weights)

    weights = torch.tensor(w, dtype=dtype, requires_grad=True)
    ours = derivatives(module(40, {"P.drive": drive}, ["P.r"])["P.r"], module["P_to_P.w"])
    for actual, expected in zip(ours, derivatives(by_hand(weights), weights), strict=True):
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("seed", [0, 1, 2, 6, 9])
def test_the_module_computes_what_a_run_does(seed):
    network, options = random_network(seed)
    network.lesions.pop("S0", None)
    inputs = {key: value for key, value in options["inputs"].items() if "trial" in value.dims}
    rec = network.run(1.2, inputs=inputs, seed=4, backend="numpy")
    outputs = network.to_torch()(12, inputs, seed=4)
    assert {"P0.r", "S0.inh"} <= set(outputs)
    for key, tensor in outputs.items():
        np.testing.assert_allclose(
            tensor if inputs else tensor[0], rec[key.replace(".", "/")], atol=1e-10
        )


def test_the_branch_not_taken_leaves_no_nan_in_the_gradient():
    cells = rs.Population(3, "y = where(x > 0, x / (1 - exp(-x)), 1) + exprel(x) \n x", name="P")
    x = torch.tensor([0.0, -1, 1], dtype=torch.float64, requires_grad=True)
    rs.Network(cells, dt=1).to_torch()(1, {"P.x": x})["P.y"].sum().backward()
    e = np.e
    np.testing.assert_allclose(x.grad, [0.5, 1 - 2 / e, 1 + (1 - 2 / e) / (1 - 1 / e) ** 2])


def test_limits_hold_under_the_users_own_optimiser():
    source = rs.Population(3, "r", name="A", sign="excitatory")
    target = rs.Population(2, "I", name="B")
    synapses = rs.Synapses(source, target, CURRENT, w=1, trainable=True, normalize="l2")
    module = rs.Network(source, target, synapses, dt=1).to_torch()
    optimiser = torch.optim.SGD(module.parameters(), 1.0)
    for _ in range(20):
        optimiser.zero_grad()
        (-module(1, {"A.r": [-5, 3, 4]})["B.I"].sum()).backward()
        optimiser.step()
    assert module(1, {"A.r": [1, 0, 0]})["B.I"].abs().max() == 0
    np.testing.assert_allclose(module.to_network()["A_to_B"].w, [[0, 0.6, 0.8]] * 2, atol=1e-9)
    np.testing.assert_allclose(synapses.w, 3**-0.5)


def test_train_recovers_a_teachers_time_constant_and_weights():
    def network(tau, w):
        cells = rs.Population(
            2,
            "dr/dt = (-r + I + drive) / tau \n I \n drive",
            name="P",
            params={"tau": tau},
            trainable={"tau": (1 * ms, None)},
        )
        return rs.Network(cells, rs.Synapses(cells, cells, CURRENT, w=w, trainable=True), dt=1 * ms)

    drive = xr.DataArray(
        np.random.default_rng(0).normal(size=(16, 8, 2)), dims=("trial", "time", "unit")
    )
    w, student = np.array([[0, -0.6], [0.4, 0.2]]), network(2 * ms, 0)
    target = network(3 * ms, w).run(8 * ms, inputs={"P.drive": drive})["P"].r
    trained, history = rs.train(
        student, [({"P.drive": drive}, target)] * 25,
        lambda out, goal: (out["P.r"] - goal).square().mean(),
        epochs=10, lr=0.05, schedule="cosine",
    )  # fmt: skip
    assert trained["P"].tau.m_as(ms) == pytest.approx(3, abs=0.01)
    np.testing.assert_allclose(trained["P_to_P"].w, w, atol=0.01)
    assert history.loss[-1] < 1e-4 * history.loss[0]
    assert student["P"].tau == 2 * ms


def test_noise_is_fresh_unless_a_seed_is_given():
    module = rs.Network(rs.Population(2, "a = xi", name="P"), dt=1).to_torch()
    assert not torch.equal(module(3)["P.a"], module(3)["P.a"])
    assert torch.equal(module(3, seed=1)["P.a"], module(3, seed=1)["P.a"])


def test_bad_training_is_explained():
    with pytest.raises(rs.RatesimError, match="trainable=True"):
        rs.train(recurrent(), [{}], lambda out: out["P.r"].sum(), steps=2)
    module = recurrent().to_torch()
    for drive, words in (
        (torch.ones(2, 4, 5), "4 samples"),
        (xr.DataArray([0, 1, 0], {"time": [0, 0.12, 0.14]}), "within one step"),
        (torch.ones(2, 3, 6), r"end in \(5,\)"),
    ):
        with pytest.raises(rs.RatesimError, match=words):
            module(3, {"P.drive": drive})


def signed_subgroups():
    cell = "dr/dt = (-r + tanh(gain * I + drive)) / tau + 0.1 * xi \n I \n drive"
    cells = rs.Population(
        5, cell, name="P", params={"tau": 1.0, "gain": 1.0}, sign=[1, 1, 1, -1, -1],
        trainable={"tau": (0.5, None), "gain": None},
    )  # fmt: skip
    part = rs.Synapses(cells[:3], cells[1:], CURRENT, w=0.1, trainable=True, name="P_to_P")
    return rs.Network(cells, part, dt=0.1, method="euler").lesion("P", [2])


TRANSFORMED = {
    "wide": lambda: recurrent(130, trainable=True),
    "sparse": lambda: recurrent(trainable=True, w=rs.connect.random(0.5, 0.1)),
    "delayed": lambda: recurrent(trainable=True, delay=np.arange(25).reshape(5, 5) % 3 / 10),
    "normalised": lambda: recurrent(trainable=True, normalize="l2", delay=0.1),
    "signed subgroups": signed_subgroups,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", TRANSFORMED)
def test_torch_func_agrees_with_loops_over_backward(case):
    network = TRANSFORMED[case]()
    module, generator = network.to_torch(), torch.Generator().manual_seed(0)
    drives = torch.rand(2, 1, 5, network["P"].size, dtype=torch.float64, generator=generator)
    # The second member of this ensemble lies outside the limits.
    members = {k: torch.stack([p, 0.3 * p - 0.05]).detach() for k, p in module.named_parameters()}

    def loss(values, drive):
        arguments = 5, {"P.drive": drive}, ["P.r", "P_to_P.exc"], 1
        outputs = torch.func.functional_call(module, values, arguments)
        return sum(tensor.square().sum() for tensor in outputs.values())

    mapped, losses = torch.func.vmap(torch.func.grad_and_value(loss))(members, drives)
    torch.testing.assert_close(torch.func.vmap(loss)(members, drives), losses)
    for n, drive in enumerate(drives):
        values = {key: both[n].clone().requires_grad_() for key, both in members.items()}
        (value := loss(values, drive := drive.clone().requires_grad_())).backward()
        torch.testing.assert_close(losses[n], value)
        for key, parameter in values.items():
            torch.testing.assert_close(mapped[key][n], parameter.grad)
        torch.testing.assert_close(torch.func.jacrev(loss, 1)(values, drive), drive.grad)
        _, slope = torch.func.jvp(lambda x, v=values: loss(v, x), (drive,), (drives[0],))
        torch.testing.assert_close(slope, (drive.grad * drives[0]).sum())
