"""`rs.train` against loops written in plain torch, and against itself in other units."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from engine.training_cases import at_call, press_ctrl_c, with_modules
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import ratesim as rs
from ratesim import Hz, ms, mV, second
from ratesim.units import registry

W = np.random.default_rng(0).normal(size=(3, 3)) / 2
X = torch.tensor(np.random.default_rng(1).normal(size=(4, 5, 6, 2)))  # batch, trial, time, feature
train = partial(rs.train, dtype="float64", progress=False)


def rnn(trainable=True, tau=20 * ms, learned=()):
    cell = "dr/dt = (-r + tanh(I + x)) / tau \n I \n x"
    cells = rs.Population(3, cell, name="P", params={"tau": tau}, trainable=learned)
    loop = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=W, trainable=trainable)
    return rs.Network(cells, loop, dt=5 * ms, method="euler")


def last_rate(x, w, tau=20):
    r = x.new_zeros(len(x), 3)
    for step in range(x.shape[1] - 1):
        r = r + 5 / tau * (torch.tanh(r @ w.T + x[:, step]) - r)
    return r


@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize("reservoir", [False, True])
def test_an_encoder_and_a_readout_learn_as_in_plain_torch(clip, reservoir):
    encoder, readout = nn.Linear(2, 3), nn.Linear(3, 1)
    twins = [copy.deepcopy(module).double() for module in (encoder, readout)]
    trained, _ = train(
        rnn(not reservoir, learned=[] if reservoir else ["tau"]),
        lambda epoch: ({"P.x": encoder(x)} for x in X),
        lambda out: (readout(out["P.r"][:, -1]) - 1).square().mean(),
        modules=[encoder, readout], epochs=3, lr=0.02, clip=clip,
    )  # fmt: skip
    w, factor = (torch.tensor(v, requires_grad=not reservoir) for v in (W, np.array(0.1)))
    parameters = [w, factor, *twins[0].parameters(), *twins[1].parameters()]
    adam = torch.optim.Adam(parameters, 0.02)
    for x in [*X] * 3:
        adam.zero_grad()
        (twins[1](last_rate(twins[0](x), w, 200 * factor)) - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(parameters, clip or np.inf)
        adam.step()
    assert_allclose(trained["P_to_P"].w, w.detach(), rtol=1e-9)
    assert trained["P"].tau.m_as(ms) == pytest.approx(200 * factor.item(), rel=1e-9)
    for module, twin in zip((encoder, readout), twins, strict=True):
        torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=1e-9, atol=0)


def test_a_parameter_that_would_not_be_trained_is_refused_unless_it_is_frozen():
    other, batches = nn.Linear(3, 3).double(), [{"P.x": np.ones((2, 6, 3))}]
    with pytest.raises(rs.RatesimError, match="modules="):
        train(rnn(), batches, lambda out: other(out["P.r"]).sum())
    with pytest.raises(rs.RatesimError, match="modules="):
        train(rnn(), [{"P.x": other(torch.ones(2, 6, 3).double())}], lambda out: out["P.r"].sum())
    other.requires_grad_(False)
    train(rnn(), batches, lambda out: other(out["P.r"]).sum())


def test_bad_modules_are_explained():
    encoder = nn.Linear(2, 3).double()
    for modules, words in ([len], "takes torch modules"), (nn.LazyLinear(2), "lazy"):
        with pytest.raises(rs.RatesimError, match=words):
            train(rnn(), [{}], lambda out: out["P.r"].sum(), modules=modules)
    with pytest.raises(rs.RatesimError, match="one batch at a time"):
        train(
            rnn(), lambda epoch: [{"P.x": encoder(x)} for x in X], lambda out: out["P.r"].sum(),
            modules=encoder,
        )  # fmt: skip


def test_modules_are_evaluated_in_validation_and_left_in_their_modes():
    idle, partly, seen = nn.Dropout().eval(), nn.Sequential(nn.Dropout().eval()), []

    def modes(*_):
        seen.append((idle.training, partly.training, partly[0].training))
        return 0

    batches = [{"P.x": np.ones((2, 6, 3))}]
    train(
        rnn(), batches, lambda out: out["P.r"].sum() + modes(), modules=[idle, partly],
        validate=modes, epochs=2,
    )  # fmt: skip
    modes()
    assert seen == [(True, True, False), (False, False, False)] * 2 + [(False, True, False)]


@pytest.mark.parametrize("call", [2, 4, 8])
def test_modules_resume_to_the_last_bit(call, tmp_path):
    path = tmp_path / "training.nc"
    torch.manual_seed(0)
    expected = with_modules()
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        with_modules(partial(at_call, call, press_ctrl_c), checkpoint=path)
    assert_array_equal(with_modules(checkpoint=path), expected)


def test_a_checkpoint_knows_its_modules(tmp_path):
    call = partial(train, rnn(), [{}], lambda out: out["P.r"].sum(), steps=3)
    call(modules=nn.Linear(2, 2), checkpoint=tmp_path / "a.nc")
    for modules in (), nn.Linear(2, 3):
        with pytest.raises(rs.RatesimError, match="another modules"):
            call(modules=modules, checkpoint=tmp_path / "a.nc", exact=False)


def membrane(time, voltage, rate, angle):
    cell = """
        dv/dt = (rest - v + I + bias + x * cos(phase) * mV) / tau : mV
        r = gain * tanh(v / (20 * mV)) : Hz
        I : mV
        x : 1
    """
    params = {
        "tau": (20 * ms).to(time), "rest": (-5 * mV).to(voltage), "bias": 0 * voltage,
        "gain": (30 * Hz).to(rate), "phase": (0.5 * registry.radian).to(angle),
    }  # fmt: skip
    cells = rs.Population(3, cell, name="P", params=params, trainable=list(params))
    w = (W * mV / Hz / 4).to(voltage / rate)
    lines = f"I_post = w * r_pre : mV (summed) \n w : {voltage / rate:~C}"
    loop = rs.Synapses(cells, cells, lines, w=w, trainable=True)
    return rs.Network(cells, loop, dt=(2 * ms).to(time), method="euler")


@pytest.mark.parametrize("optimizer", [None, torch.optim.SGD])
def test_learning_does_not_depend_on_units(optimizer):
    units = (ms, mV, Hz, registry.degree), (second, registry.volt, registry.kHz, registry.radian)
    first, other = (
        train(
            membrane(*choice), [{"P.x": np.ones((2, 9, 3))}] * 10,
            lambda out: (out["P.r"] - 3).square().mean(), lr=0.01, clip=5, optimizer=optimizer,
        )[0]
        for choice in units
    )  # fmt: skip
    start = membrane(*units[0])
    for owner, name in [("P_to_P", "w"), *(("P", key) for key in start["P"].trainable)]:
        value, expected = (getattr(net[owner], name) for net in (first, other))
        assert_allclose(value.magnitude, expected.m_as(value.units), rtol=1e-9)
        assert not np.allclose(value.magnitude, getattr(start[owner], name).magnitude, rtol=1e-5)


def test_scales_are_the_sizes_that_the_manual_gives():
    scales = membrane(ms, registry.volt, Hz, registry.degree).to_torch().scales()
    expected = {
        "P.tau": 200,
        "P.rest": 0.005,
        "P.bias": 0.005,
        "P.gain": 30,
        "P.phase": 180 / np.pi,
    }
    assert scales == pytest.approx(expected | {"P_to_P.w": 0.001})
    assert rnn().to_torch().scales() == {"P_to_P.w": 1}
    for unit, scale in {"Hz": 1, "mV": 1, "pA": 1, "nS": 1, "uM": 1, "ms": 10}.items():
        zero = registry.Quantity(0.0, unit)
        cells = rs.Population(1, f"y = a : {unit}", name="P", params={"a": zero}, trainable=["a"])
        assert rs.Network(cells, dt=1 * ms).to_torch().scales() == pytest.approx({"P.a": scale})
    for tau, scale in (0.1, 1), (0.5, 1), (4, 4):
        assert rnn(False, tau * second, ["tau"]).to_torch().scales() == {"P.tau": scale}


def test_no_two_seeds_steps_or_validations_share_noise():
    cells = rs.Population(1, "z = a + rand()", name="P", params={"a": 0.0}, trainable=["a"])
    net, draws = rs.Network(cells, dt=1), []

    def note(outputs):
        draws.append(outputs["P.z"].item())
        return outputs["P.z"].sum()

    for seed in 0, 1, 2, 2**20, 2**32, 2**32 + 1, 2**33:
        train(
            net, [{}] * 2, note, steps=1, epochs=2, lr=0, seed=seed,
            validate=lambda module: note(module(1)) + note(module(1)),
        )  # fmt: skip
        module = rs.Network(cells, dt=1, seed=seed).to_torch()
        for _ in range(3):
            note(module(1))
    assert len(set(draws)) == len(draws) == 7 * 11
