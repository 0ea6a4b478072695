"""Dale's law holds on every route to the weights."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import driven, sweep
from torch.nn.utils import parametrize

import ratesim as rs

PLAIN, GAINED = "dr/dt = -r + J", "dr/dt = -r + g * J"
GABA = "ds/dt = -s + J \n dr/dt = -r + relu(1 - s)"
WRONG = -np.eye(2)


def test_inhibitory_weights_behind_a_filter_learn(backend):
    net = driven(GABA, sign="inhibitory", rule="dw/dt = 1", w=0.0)
    np.testing.assert_allclose(net.run(1.0, backend=backend)["final/S_to_P"].w, 1.0)


@pytest.mark.parametrize(
    ("cell", "summand", "right"),
    [
        (PLAIN, "w * r_pre", -1),
        (GABA, "w * r_pre", 1),
        (PLAIN, "-w * r_pre", 1),
        (PLAIN, "w * r_pre * (-7.3 - r_post)", 1),
        ("dr/dt = -r + J * (-1 - r)", "w * r_pre", 1),
    ],
)
def test_an_inhibitory_source_lowers_its_targets(cell, summand, right):
    rates = sweep("level", [1.0, 2.0])
    net = driven(cell, sign="inhibitory", summand=summand, w=0.3 * right)
    final = net.run(1, inputs={"S.r": rates}, backend="numpy")["final/P"].r
    assert (final.diff("level") < 0).all()
    with pytest.raises(rs.RatesimError, match=r"Dale|effect="):
        driven(cell, sign="inhibitory", summand=summand, w=-0.3 * right)


def test_a_line_that_ignores_the_weights_sign_must_have_the_right_one_itself():
    for w in (1, -1):
        assert (
            driven(PLAIN, sign="inhibitory", summand="-abs(w) * r_pre", w=w)["S_to_P"].w[0, 0] == w
        )
        with pytest.raises(rs.RatesimError, match="Dale"):
            driven(PLAIN, sign="inhibitory", summand="abs(w) * r_pre", w=w)


def test_a_negative_gain_can_be_switched_off():
    net = driven(GAINED, params={"g": -1.0}, sign="inhibitory")
    assert (net.run(0.1, inputs={"P.g": 0.0}, backend="numpy")["S_to_P"].inh == -1).all()
    net["P"].g = 0
    assert not net.run(0.1, backend="numpy")["P"].r.any()


@pytest.mark.parametrize("inputs", [{"S_to_P.w": WRONG}, {"P.g": -1.0}])
@pytest.mark.parametrize(
    "use",
    [
        lambda net, inputs: net.run(0.1, inputs=inputs, record=[]),
        lambda net, inputs: net.settle(inputs=inputs, tol=1e-3, max_steps=10),
        lambda net, inputs: net.to_torch()(3, inputs, record=["P.r"]),
        lambda net, inputs: net.vector_field(inputs),
        lambda net, inputs: net.vector_field(parameters=list(inputs))(np.zeros(2), inputs),
    ],
)
def test_given_values_may_not_break_it(use, inputs):
    with pytest.raises(rs.RatesimError, match="Dale"):
        use(driven(GAINED, params={"g": 1.0}, sign="excitatory"), inputs)


def test_a_gain_and_the_weights_may_turn_together():
    net = driven(GAINED, params={"g": 1.0}, sign="excitatory")
    inputs = {"S_to_P.w": WRONG, "P.g": -1.0}
    assert (net.run(0.1, inputs=inputs, backend="numpy")["S_to_P"].exc == 1).all()
    assert (net.to_torch()(3, inputs)["S_to_P.exc"] == 1).all()


def test_weights_from_another_network_are_checked():
    free = driven(PLAIN, rule="dw/dt = -9").run(1.0, backend="numpy")
    with pytest.raises(rs.RatesimError, match="Dale"):
        driven(PLAIN, rule="dw/dt = -9", sign="excitatory").run(1.0, start=free)


def test_a_transpose_checks_the_weights_given_to_its_owner():
    a = rs.Population(2, "dr/dt = -r + J \n J : 1", name="A")
    b = rs.Population(2, "dr/dt = -r + J \n J : 1", name="B", sign="excitatory")
    up = rs.Synapses(a, b, "J_post = w * r_pre (summed)", w=1)
    net = rs.Network(a, b, up, rs.Synapses(b, a, "J_post = w * r_pre (summed)", w=up.T), dt=0.1)
    with pytest.raises(rs.RatesimError, match="'B_to_A' breaks Dale"):
        net.run(0.1, inputs={"A_to_B.w": WRONG})


class Shifted(torch.nn.Module):
    def forward(self, w):
        return w - 0.5


def test_a_parametrisation_is_held_to_it():
    module = driven(PLAIN, sign="excitatory", trainable=True).to_torch()
    parametrize.register_parametrization(module, "S_to_P:w", Shifted())
    out = module(2)
    assert not out["S_to_P.inh"].any()
    out["P.J"].sum().backward()
    np.testing.assert_array_equal(next(module.parameters()).grad, 2 * np.eye(2))
    np.testing.assert_array_equal(module.to_network()["S_to_P"].w, 0.5 * np.eye(2))


def test_torch_func_sees_the_given_values():
    module = driven(GAINED, params={"g": 1.0}, sign="excitatory").to_torch()
    total = torch.func.vmap(torch.func.grad(lambda g: module(2, {"P.g": g}, ["P.r"])["P.r"].sum()))
    np.testing.assert_allclose(total(torch.tensor([1.0, 2.0], dtype=torch.float64)), 0.02)
    with pytest.raises(rs.RatesimError, match="effect="):
        total(torch.tensor([1.0, -2.0], dtype=torch.float64))


def pushed_down(net, way=1):
    def loss(outputs):
        return way * outputs["P.r"].mean()

    return rs.train(net, [{}], loss, steps=5, epochs=30, lr=0.1, progress=False)[0]


@pytest.mark.parametrize("g", [0.5, -0.5])
def test_a_trained_gain_stops_at_zero(g):
    sign = "excitatory" if g > 0 else "inhibitory"
    trained = pushed_down(driven(GAINED, params={"g": g}, learned=["g"], sign=sign), np.sign(g))
    assert trained["P"].g == pytest.approx(0, abs=1e-9)
    assert trained.effect("S_to_P") == np.sign(g)


def test_a_trained_gain_of_the_synapses_stops_at_zero():
    cells = rs.Population(1, "dr/dt = 1 - r + J \n J : 1", name="P", sign="excitatory")
    line = "J_post = g * w * r_pre (summed)"
    loop = rs.Synapses(cells, cells, line, w=1, params={"g": 0.5}, trainable=["g"])
    assert pushed_down(rs.Network(cells, loop, dt=0.1))["P_to_P"].g == 0


@pytest.mark.parametrize(("gain", "end"), [("g - 0.1", 0.1), ("1 + g", -1)])
def test_a_trained_value_stops_where_its_gain_is_zero(gain, end):
    net = driven(f"dr/dt = -r + ({gain}) * J", params={"g": 0.5}, learned=["g"], sign="excitatory")
    assert pushed_down(net)["P"].g == pytest.approx(end, rel=1e-5)


def test_values_that_only_break_it_together_are_an_error():
    options = {"params": {"g": 1, "h": 1}, "learned": ["g", "h"], "sign": "excitatory"}
    with pytest.raises(rs.RatesimError, match="Dale"):
        pushed_down(driven("dr/dt = -r + (g + h) * J", **options))


def test_without_the_law_the_split_follows_a_trained_gain():
    module = driven(GAINED, params={"g": 0.5}, learned=["g"]).to_torch()
    assert (module(2)["S_to_P.exc"] == 1).all()
    module["P.g"].data.fill_(-0.5)
    assert (module(2)["S_to_P.inh"] == -1).all()


def test_a_saved_network_whose_effects_were_misjudged_does_what_it_did():
    """Version 0.1.0 took S_to_P for excitation, and gave S_to_Q an effect where there is none."""
    with pytest.warns(UserWarning, match="keep the signs"):
        net = rs.load(Path(__file__).with_name("formats") / "v1" / "misjudged_network.nc")
    assert (net.effect("S_to_P"), net["S"].sign) == (-1, "inhibitory")
    final = net.run(1.0, backend="numpy")["final"]
    assert not final["S_to_P"].w.any()  # it rose from -0.5, and stopped at zero
    assert (final["Q"].J == -0.5).all()
