"""A projection's effect is the sign of the first change that a small kick makes in the output."""

import os

import numpy as np
import pint
import pytest
import xarray as xr
from support import driven, sweep

import ratesim as rs
from ratesim import Hz, ms, mV

H = "(270*({0}) - 108) / (1 - exp(-0.154*(270*({0}) - 108)))".format
TEXTBOOK = {
    "filtered GABA": ("ds/dt = -s + J \n dr/dt = -r + relu(1 - s)", "r", -1),
    "second-order synapse": ("dy/dt = z \n dz/dt = J - 2*z - y \n r = sigmoid(1 - y)", "r", -1),
    "two exponentials": ("da/dt = J - a/5 \n db/dt = J - b \n r = relu(2 - a + b)", "r", -1),
    "depression": ("r = relu(J) \n dx/dt = (1 - x) - 0.2*x*r", "r x", 1),
    "depression, sent as one": ("r = relu(J) \n dx/dt = 1 - x - x*r \n out = r*x", "out", 1),
    "facilitation": ("dr/dt = -r + relu(3 - J) \n du/dt = 0.2 - u + (1 - u)*r", "r u", -1),
    "homeostasis": ("r = relu(J + h) \n dh/dt = (1 - r) / 100", "r", 1),
    "feedforward adaptation": ("ds/dt = J - s \n dr/dt = -r + relu(3 + J - s)", "r", 1),
    "synaptic scaling": ("dr/dt = -r + relu(g * J) \n dg/dt = (1 - r) / 100", "r", 1),
    "interactive activation": ("da/dt = where(J > 0, (1 - a)*J, (a + 0.2)*J) - 0.1*a", "a", 1),
    "noisy current": ("dv/dt = -v + J*(70 - v) + o \n do/dt = -o + xi", "v", 1),
    "adaptation": ("dr/dt = -r + relu(J - 3*a) \n da/dt = r - a", "r", 1),
    "negative definition": ("g = -2 \n dr/dt = -r + relu(3 + g*J)", "r", -1),
    "Wong-Wang": (f"r = {H('J + 0.3')} \n ds/dt = -s + (1 - s)*r/1000", "s", 1),
    "Wong-Wang, subtracted": (f"ds/dt = -s + (1 - s) * {H('0.6 - J')} / 1000", "s", -1),
    "Wong-Wang with exprel": ("ds/dt = -s + (1 - s) / exprel(-J)", "s", 1),
    "Naka-Rushton": ("dr/dt = -r + relu(J)**2 / (1 + relu(J)**2)", "r", 1),
    "Naka-Rushton, bare": ("dr/dt = -r + 9 * J**2.5 / (4**2.5 + J**2.5)", "r", 1),
    "Hill, squared": ("r = J*J / (0.3 + J*J)", "r", 1),
    "Naka-Rushton with where": ("u = 3 - J \n r = where(u > 0, u**2 / (1 + u**2), 0)", "r", -1),
    "logistic": ("dr/dt = -r + exp(-J) / (1 + exp(-J))", "r", -1),
    "softplus": ("dr/dt = -r + log(1 + exp(4*J)) / 4", "r", 1),
    "tanh": ("r = (exp(J) - exp(-J)) / (exp(J) + exp(-J))", "r", 1),
    "leaky relu": ("r = maximum(-J, -0.1*J)", "r", -1),
    "masked relu": ("u = 1 - J \n r = u * (u > 0)", "r", -1),
    "softsign": ("r = J / (1 + abs(J))", "r", 1),
    "power law": ("dr/dt = -r + 0.04 * relu(9 - J)**2", "r", -1),
    "refractory": ("dr/dt = -r + (1 - r) * sigmoid(2 - J)", "r", -1),
    "divisive": ("dr/dt = -r + 3 / (0.1 + J)", "r", -1),
    "shunting": ("dv/dt = -v + 1 - v*J \n r = relu(v)", "r", -1),
    "conductance": ("dv/dt = -v + J*(3 - v) \n r = relu(v)", "r", 1),
    "GABA conductance": ("dg/dt = J - g \n dv/dt = 1 - v + g*(-0.5 - v) \n r = tanh(v)", "r", -1),
    "softmax": ("r = exp(J) / sum(exp(J))", "r", 1),
    "normalisation": ("dr/dt = -r + relu(J)**2 / (1 + sum(relu(J)**2))", "r", 1),
    "mean removed": ("r = relu(1 + mean(J) - J)", "r", -1),
    "FitzHugh-Nagumo": ("dv/dt = v - v**3/3 - u + J \n du/dt = 0.08*(v + 0.7 - 0.8*u)", "v", 1),
    "exact mean field": ("dr/dt = 0.3 + 2*r*v \n dv/dt = v**2 - 5 - J - 10*r**2", "r", -1),
    "leaky map": ("h = 0.8 * prev(h) + 0.2 * tanh(-J)", "h", -1),
    "gated map": ("z = sigmoid(prev(h)) \n h = z * prev(h) + (1 - z) * tanh(J)", "h", 1),
    "filtered map": ("s = 0.5 * prev(s) + J \n r = relu(9 - prev(s))", "r", -1),
}
NO_ONE_SIGN = [
    "dr/dt = -r + cos(3*J + r)",
    "r = exp(-(J - 50)**2)",
    "r = J + 5 * exp(-((J - 700) / 0.01)**2)",
    "r = where(J > 20, 0, J)",
    "r = sigmoid(J) * sigmoid(40 - J)",
    "r = J - J**3 / 1e6",
    "r = J**3 - 30*J**2 + 299*J",
    "r = J % 3",
    "r = abs(J - 2)",
    "dr/dt = sin(t) - r + J * (0.5 - r)",
    "dx/dt = -x + 1 + 3*xi \n r = x * J",
    "r = J * (i - 0.5)",
    "r = J * cos(t)",
    "ds/dt = J - s \n r = i * J - s",
    "ds/dt = J - s \n r = (t < 1) * J - s",
    "ds/dt = J - s \n r = where(i < 1, J, -s)",
    "dr/dt = -r + J * (-2 - r) + 2 * xi",
    "ds/dt = J - s \n dr/dt = -r + relu(J - 5) - s",
]


def kicked(net, outputs, levels=(0.05, 0.5, 2.0)):
    """The signs of the outputs' first changes after kicks to one unit, from several states."""
    rows = [(level, step) for level in levels for step in (9, 30, 70)]
    rates = np.repeat([[level] for level, _ in rows], 80, axis=1)[None].repeat(2, axis=0)
    for row, (_, step) in enumerate(rows):
        rates[1, row, step] += 1e-3
    source = np.stack([rates[1], rates[0]], axis=-1), np.stack([rates[0], rates[0]], axis=-1)
    labels = {"kick": [1, 0], "case": range(len(rows))}
    given = xr.DataArray(np.array(source), labels, ("kick", "case", "time", "unit"))
    record = [f"P.{name}" for name in outputs.split()]
    options = {"record": record, "shared_noise": ["kick"], "backend": "numpy", "strict": False}
    rec = net.run(80 * net.dt, inputs={"S.r": given}, **options)
    values = (
        rec["P"].to_dataset().to_dataarray().isel(unit=0).transpose("kick", "case", "time", ...)
    )
    signs = set()
    for change, size in zip((values[0] - values[1]).values, abs(values[1]).values, strict=True):
        first = change[change.any(axis=1).argmax()]
        signs |= set(np.sign(first[abs(first) > 1e-13 * (1 + size.max())]))
    return signs


def effect_or_none(net):
    try:
        return net.effect("S_to_P")
    except rs.RatesimError:
        return None


@pytest.mark.parametrize("name", TEXTBOOK)
def test_textbook_cells_need_no_hint(name):
    cell, outputs, effect = TEXTBOOK[name]
    net = driven(cell, outputs)
    assert kicked(net, outputs) == {effect}
    assert net.effect("S_to_P") == net["S_to_P"].effect == effect
    assert net.action("S_to_P") == ("excitatory" if effect > 0 else "inhibitory")


def test_the_split_follows_the_effect_on_every_backend(backend):
    split = driven(TEXTBOOK["filtered GABA"][0]).run(0.1, backend=backend)["S_to_P"]
    assert (split.inh == -1).all()
    assert not split.exc.any()


STAGES = [
    "{y} = {g} * {x} + {c}",
    "d{y}/dt = ({g} * {x} + {c} - {y}) / 2",
    "d{y}/dt = {y}_ \n d{y}_/dt = {g} * {x} - 2*{y}_ - {y}",
    "{y} = tanh({g} * {x} - {y}_) \n d{y}_/dt = {y} - {y}_",
    "{y} = sigmoid({c} + {g} * {x}) * {y}_ \n d{y}_/dt = 1 - {y}_ - {y}",
    "{y} = 1 / (1 + exp({g} * {x} + {c}))",
    "{y} = ({g} * {x} + {c}) / (1 - exp(-({g} * {x} + {c})))",
    "{y} = softplus({g} * {x})**2 / (1 + softplus({g} * {x})**2)",
    "d{y}/dt = -{y} + (1 - {y}) * sigmoid({g} * {x})",
    "{y} = 0.5 * prev({y}) + {g} * {x}",
]
ODD_STAGES = [
    "{y} = sin({g} * {x})",
    "{y} = ({x} + {c})**2",
    "{y} = {x} * ({c} + {z})",
    "{y} = {g} * {x} + {c} * {z}",
    "{y} = {g} * {x} + {c} * tanh({x})",
    "{y} = {z} / (1 + {x}**2)",
    "{y} = {x} * sigmoid({g} * {x})",
    "{y} = where({x} > {c}, {g} * {x}, {x})",
    "d{y}/dt = -{y} + {x} * ({c} - {y})",
    "d{y}/dt = {c} - {y} + {g} * {x} * {y}",
    "d{y}/dt = {g} * {x} - {y} + {c} * {z}",
]


def random_cell(rng, stages):
    lines, signals = [], ["J"]
    for n in range(rng.integers(1, 5)):
        g, c = (f"({rng.choice([-1, 1]) * rng.uniform(0.2, 2):.3f})" for _ in range(2))
        names = {"x": signals[-1], "y": f"v{n}", "z": rng.choice(signals)}
        lines.append(rng.choice(stages).format(g=g, c=c, **names))
        signals.append(f"v{n}")
    return "\n".join(lines), signals[-1]


SEEDS = range(int(os.environ.get("RATESIM_RANDOM_CELLS", 25)))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_chain_of_textbook_parts_gets_its_true_sign(seed):
    cell, output = random_cell(np.random.default_rng(seed), STAGES)
    net = driven(cell, output, dt=0.05)
    assert kicked(net, output) <= {net.effect("S_to_P")}, cell


@pytest.mark.parametrize("seed", SEEDS)
def test_an_odd_cell_gets_its_true_sign_or_none(seed):
    cell, output = random_cell(np.random.default_rng(seed), STAGES + 2 * ODD_STAGES)
    net = driven(cell, output, w=(-1) ** seed, dt=0.05)
    if effect := effect_or_none(net):
        assert {(-1) ** seed * sign for sign in kicked(net, output)} <= {effect}, cell


@pytest.mark.parametrize("cell", NO_ONE_SIGN)
def test_a_cell_with_no_one_sign_runs_without_its_split(cell):
    net = driven(cell)
    rec = net.run(0.1, backend="numpy")
    assert "S_to_P" not in rec.children
    assert "effect" not in rec["final/S_to_P"].attrs
    assert "no one sign" in net.summary()
    for needs_it in (
        lambda: net.run(0.1, record=["S_to_P.exc"]),
        lambda: net.run(0.1, record=["S_to_P"]),
        lambda: rs.analyses.drive(rec, "P"),
        lambda: driven(cell, sign="excitatory"),
    ):
        with pytest.raises(rs.RatesimError, match=r"effect=\+1"):
            needs_it()
    assert (driven(cell, effect=-1).run(0.1, backend="numpy")["S_to_P"].inh == -1).all()


def test_a_cell_with_no_one_sign_trains():
    module = driven(NO_ONE_SIGN[0], trainable=True).to_torch()
    module(3)["P.r"].sum().backward()
    assert module["S_to_P.w"].grad.all()
    with pytest.raises(rs.RatesimError, match="effect="):
        module(3, record=["S_to_P.inh"])


@pytest.mark.parametrize(
    ("cell", "effect"),
    [
        ("", 1),
        ("ds/dt = -s + J \n dr/dt = -r + relu(1 - s)", -1),
        ("dy/dt = z \n dz/dt = J - 2*z - y \n r = sigmoid(1 - y)", -1),
        ("inhibition = 2 * J \n dv/dt = -v - inhibition", -1),
        ("r = relu(J + h) \n dh/dt = 1 - r", 1),
        ("dv/dt = -v - J - a \n r = relu(v) \n da/dt = r - a", -1),
        ("e = 1 - J \n cost = mean(e**2) : 1 (shared)", -1),
        ("dr/dt = -r + relu(J) \n dx/dt = 1 - x - 0.2*x*r", 1),
        ("dr/dt = -r + J \n dx/dt = 1 - x - x*relu(r)", 1),
        ("dr/dt = -r + J \n miss = relu(1 - r)", None),
        ("on = relu(J) \n off = relu(-J)", None),
        ("e = -J \n cost = 0.5 * e**2", None),
        ("dv/dt = J \n du/dt = -J", None),
    ],
)
def test_a_cell_that_sends_nothing_is_judged_by_all_that_could_be_its_output(cell, effect):
    assert effect_or_none(driven(cell, "")) == effect


def test_the_output_is_what_is_sent():
    cell = "on = relu(J) \n off = relu(1 - J)"
    assert [effect_or_none(driven(cell, sent)) for sent in ("on", "off", "on off")] == [1, -1, None]


@pytest.mark.parametrize(
    ("gain", "effect"),
    [
        (-1.0, -1),
        ([-1.0, -2.0], -1),
        ([0.0, -2.0], -1),
        (0.0, 1),
        (sweep("level", [-2.0, 0.0]), -1),
        ([1.0, -1.0], None),
        (sweep("level", [1.0, -1.0]), None),
        (xr.DataArray([-1.0], {"time": [0.0]}), -1),
        (xr.DataArray([-1.0], {"time": [0.05]}), None),  # until then, the gain is its own 1
    ],
)
def test_the_values_of_the_run_decide(gain, effect):
    net = driven("dr/dt = -r + tanh(g * J)", params={"g": 1.0})
    rec = net.run(0.1, inputs={"P.g": gain}, backend="numpy")
    assert rec["final/S_to_P"].attrs.get("effect") == effect
    if effect:
        assert (rec["S_to_P"].exc + rec["S_to_P"].inh == effect).all()
    else:
        assert "S_to_P" not in rec.children


def test_a_value_that_is_changed_in_place_is_noticed():
    net = driven("dr/dt = -r + tanh(g * J) \n g : 1")
    net["P"].g = [1, 1]
    assert net.effect("S_to_P") == 1
    net["P"].g[:] = -1
    assert net.effect("S_to_P") == -1


def test_a_gain_of_zero_leaves_a_unit_to_its_longer_path():
    cell = "ds/dt = J - s \n r = g * J - s \n g : 1"
    nets = [driven(cell) for _ in range(3)]
    for net, gains in zip(nets, ([1, 2], [0, 0], [0, 1]), strict=True):
        net["P"].g = gains
    assert list(map(effect_or_none, nets)) == [1, -1, None]


def test_a_subgroup_is_judged_by_its_own_units():
    cells = rs.Population(4, "dr/dt = -r + g * J \n J : 1", name="P", params={"g": [1, 2, -1, -3]})
    line = "J_post = w * r_pre (summed)"
    halves = [rs.Synapses(cells, cells[a : a + 2], line, w=1, name=f"to{a}") for a in (0, 2)]
    net = rs.Network(cells, *halves, dt=0.1)
    assert (net.effect("to0"), net.effect("to2")) == (1, -1)


@pytest.mark.parametrize(("noise", "effects"), [(0, (1, -1)), (1, (1, -1)), (15, (None, None))])
def test_conductances_with_units_and_noise(noise, effects):
    lines = """
        dv/dt = (g_L*(E_L - v) + g_e*(E_e - v) + g_i*(E_i - v)) / C + sigma*xi/sqrt(ms) : volt
        r = relu(v + 55*mV) * Hz/mV : Hz
        g_e : nS
        g_i : nS
    """
    nS, pF = pint.Unit("nS"), pint.Unit("pF")
    params = {"E_L": -65 * mV, "E_e": 0 * mV, "E_i": -80 * mV, "g_L": 10 * nS, "C": 100 * pF}
    cells = rs.Population(2, lines, name="P", params=params | {"sigma": noise * mV})
    cells.v = -65 * mV
    synapses = [
        rs.Synapses(cells, cells, f"g_{k}_post = w * r_pre * nS/Hz : nS (summed)", w=1, name=k)
        for k in "ei"
    ]
    rec = rs.Network(cells, *synapses, dt=0.1 * ms).run(0.1 * ms, backend="numpy")
    assert tuple(rec[f"final/{k}"].attrs.get("effect") for k in "ei") == effects


def test_wong_and_wang_as_published():
    lines = """
        dS/dt = -S / (100*ms) + (1 - S) * 0.641 * H + 0.01 * xi / sqrt(ms)
        H = (a*x - b) / (1 - exp(-d * (a*x - b))) : Hz
        x = own - other + 0.3255*nA : amp
        own : nA
        other : nA
    """
    params = {
        "a": pint.Quantity(270, "Hz/nA"),
        "b": 108 * Hz,
        "d": np.array([0.154, 0.16]) * rs.second,
    }
    cells = rs.Population(2, lines, name="P", params=params)
    line = "{}_post = w * S_pre * nA : nA (summed)".format
    synapses = [rs.Synapses(cells, cells, line(k), w=0.2, name=k) for k in ("own", "other")]
    net = rs.Network(cells, *synapses, dt=0.5 * ms)
    assert (net.effect("own"), net.effect("other"), net.effect("P.b")) == (1, -1, -1)
