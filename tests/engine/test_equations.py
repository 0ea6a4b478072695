import math

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from support import evaluate

import ratesim as rs
from ratesim import Hz, ms, mV, second
from ratesim.equations.functions import DRAWS, FUNCTIONS, REDUCTIONS

ORACLES = {
    **{
        f"{name}(x)": getattr(np, name)
        for name in [
            *("exp", "expm1", "log", "log10", "log1p", "sqrt", "sin", "cos", "tan", "sinh", "cosh"),
            *("tanh", "arcsin", "arccos", "arctan", "floor", "ceil", "abs", "sign"),
        ]
    },
    "int(x)": np.trunc,
    "erf(x)": scipy.special.erf,
    "exprel(x)": scipy.special.exprel,
    "sigmoid(x)": scipy.special.expit,
    "softplus(x)": lambda x: np.logaddexp(x, 0),
    "relu(x)": lambda x: np.maximum(x, 0),
    "minimum(0.5, x)": lambda x: np.minimum(x, 0.5),
    "maximum(x, 0.5)": lambda x: np.maximum(x, 0.5),
    "clip(x, -1, inf)": lambda x: np.clip(x, -1, np.inf),
    "arctan2(x, -2)": lambda x: np.arctan2(x, -2),
    "where(x > 1, x, -x)": lambda x: np.where(x > 1, x, -x),
    "x % 0.75": lambda x: x % 0.75,
    "x // 2": lambda x: np.floor(x / 2),
    "x**3 + 2**-x": lambda x: x**3 + 2**-x,
    "x**-2": lambda x: 1 / x**2,
    "x**1.5": lambda x: np.sqrt(x) ** 3,
    "(x > 0) + (x > 0) - (x == 0)": lambda x: 2.0 * (x > 0) - (x == 0),
    "(0 < x <= 1) or not x != -1 and x": lambda x: 1.0 * ((x > 0) & (x <= 1) | (x == -1)),
    "1 - (2 - x) / (4 / -x)": lambda x: 1 - (2 - x) / (4 / -x),
}


def test_every_function_has_an_oracle():
    called = {text.partition("(")[0] for text in ORACLES}
    assert set(FUNCTIONS) - called == {"prev", *REDUCTIONS, *DRAWS}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 4e-15), ("float32", 2e-6)])
def test_functions_match_numpy_and_scipy(backend, dtype, tolerance):
    rng = np.random.default_rng(0)
    special = [
        0,
        1,
        -1,
        np.nan,
        1e-9,
        -1e-9,
        59.9,
        60.1,
        -59.9,
        -60.1,
        80,
        -80,
        709,
        -700,
        800,
        -800,
    ]
    x = np.concatenate([special, rng.normal(0, 3, 500), rng.uniform(-1, 1, 100)]).astype(dtype)
    x = x if dtype == "float64" else x[np.abs(x) < 700]
    lines = [f"y{n} = {text}" for n, text in enumerate(ORACLES)]
    result = evaluate("\n".join(["x", *lines]), backend, len(x), dtype, x=x)
    with np.errstate(all="ignore"):
        for n, (text, oracle) in enumerate(ORACLES.items()):
            slack = tolerance * 30 if " " in text else 0
            expected = oracle(x.astype(float))
            np.testing.assert_allclose(result[f"y{n}"], expected, tolerance, slack, err_msg=text)


def test_arithmetic_is_ieee(backend):
    lines = "a = 1 / x \n b = x / x \n c = relu(b) \n d = exp(a) + tanh(-a)"
    lines += "\n e = exp(-a) \n m = max(b)"
    result = evaluate(lines + "\n x", backend, 9, x=np.arange(9))
    np.testing.assert_equal(
        [float(result[name][0]) for name in "abcdem"], [np.inf, np.nan, np.nan, np.inf, 0, np.nan]
    )


def test_built_in_names_and_reductions(backend):
    lines = "a = i / N + pi \n b = sum(i) + mean(i**2) * max(-i - 1) \n c = t + dt \n d = sum(1)"
    result = evaluate(lines, backend, 4)
    np.testing.assert_allclose(result.a, np.arange(4) / 4 + math.pi)
    assert [float(result[name][3]) for name in "bcd"] == [6 - 3.5, 1, 4]


def test_sums_of_many_single_precision_values_stay_accurate(backend):
    result = evaluate("total = sum(x) : 1 (shared) \n x", backend, 10**6, "float32", x=0.1)
    assert result.total.dims == ()
    assert float(result.total) == pytest.approx(1e5, rel=1e-5)


def test_comments_continuations_flags_and_any_order(backend):
    text = """
        # a comment: with = signs
        a = (b +      # b is defined below
             c) * 2 : 1
        b = c \\
            + 1
        c = λ_ *
            gamma
            - E : 1 (constant over dt)
        E : 1 (constant)
        gamma
    """
    assert evaluate(text, backend, params={"λ_": 3}, gamma=2, E=1).a == 22


def test_greek_letters_have_one_spelling():
    assert evaluate("y = ϕ + µ", "numba", params={"φ": 1, "\u00b5": 2}).y == 3


def test_names_of_the_generated_code_and_of_units_stay_the_users(backend):
    names = [
        "table",
        "run",
        "k",
        "real",
        "amp",
        "cm",
        "e",
        "size",
        "step",
        "_x",
        "self",
        "S",
        "beta",
    ]
    text = "\n".join(f"{name} = {n} + t" for n, name in enumerate(names))
    assert evaluate(f"{text} \n y = {' + '.join(names)}", backend).y == sum(range(len(names)))


def test_prev_is_the_last_step_and_starts_at_the_initial_value(backend):
    cells = rs.Population(1, "a = prev(a) + b \n b = prev(a) \n dx/dt = 1 \n y = prev(x)", name="P")
    cells.a, cells.x = 1, 5
    rec = rs.Network(cells, dt=1, method="rk4").run(4, backend=backend)["P"]
    assert rec.a.values.ravel().tolist() == [2, 4, 8, 16]
    np.testing.assert_allclose(rec.y.values.ravel(), [5, 5, 6, 7])


def test_definitions_and_sums_are_ordered_across_the_network(backend):
    layers = [rs.Population(1, "y = 2 * I + x \n I \n x", name=name) for name in "CBA"]
    layers[2].x = 1
    links = [
        rs.Synapses(layers[n + 1], layers[n], "I_post = w * y_pre (summed)", w=[[3]])
        for n in (0, 1)
    ]
    assert rs.Network(*links, *layers, dt=1).run(1, backend=backend)["C"].y.item() == 36


def test_units_convert_and_results_keep_the_declared_unit(backend):
    text = """
        dv/dt = (-(v + 0.07*volt) + R * I) / tau : mV
        rate = clip((v + 60*mV) * gain, 0*Hz, 1*kHz) : Hz
        late = t >= 0.002*second
        I : nA
    """
    params = {
        "tau": 0.01 * second,
        "R": rs.units.registry.Quantity(20, "Mohm"),
        "gain": 5 * Hz / mV,
    }
    cells = rs.Population(1, text, name="P", params=params)
    cells.v, cells.I = -70 * mV, rs.units.registry.Quantity(1000, "pA")
    rec = rs.Network(cells, dt=1 * ms, method="exponential_euler").run(
        0.03 * second, backend=backend
    )["P"]
    expected = -50 - 20 * np.exp(-np.arange(30) / 10)
    np.testing.assert_allclose(rec.v[:, 0], expected, rtol=1e-13)
    np.testing.assert_allclose(rec.rate[:, 0], np.maximum(5 * (expected + 60), 0), atol=1e-10)
    assert rec.late[:4, 0].values.tolist() == [0, 0, 1, 1]
    assert [rec[name].units for name in ("v", "rate", "late", "time")] == ["mV", "Hz", "1", "ms"]
    assert cells.tau == 0.01 * second


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("dr/dt = -r / tua", "Unknown name 'tua'.*Did you mean 'tau'"),
        ("dr/dt = -r", "units do not match.*time constant"),
        ("dr/dt = (-r + 1*mV) / tau", "units do not match.*mV"),
        ("dr/dt = -r / tau + xi", "units do not match"),
        ("dr/dt = xi**2", "noise must enter"),
        ("dr/dt = randn() / tau", "Use xi"),
        ("y = exp(tau)", "exp.. must have no unit"),
        ("y = tau : Hz", "right-hand side is in ms"),
        ("y = 2^3", r"'\*\*'"),
        ("y = lambda * 2", "keyword.*lambda_"),
        ("y = np.exp(1)", r"exp\(x\), not np"),
        ("y = tahn(1)", "Did you mean 'tanh'"),
        ("y = max(1, 2)", r"maximum\(a, b\)"),
        ("y = 1 if t else 0", "where"),
        ("y = prev(1 + t)", "variable's name"),
        ("y = prev(N)", "name of a variable"),
        ("y = (1 +", "brackets"),
        ("y = __import__('os')", "Only numbers"),
        ("y = 1 : furlongs_per_day", "not a unit"),
        ("dx/dt = 1 / tau : dB", "logarithmic"),
        ("y = i : 1 (shared)", "not shared"),
        ("t = 1", "built in"),
        ("tau * dr/dt = -r", "right-hand side"),
        ("dv/dt = -v / tau : 1 (unless refractory)", "spiking"),
        ("v += 1", "spiking"),
        ("y : 1 (konstant)", "Did you mean 'constant'"),
        ("I_post = 1 : 1 (summed)", "belongs in Synapses"),
    ],
)
def test_errors_name_the_object_quote_the_line_and_suggest_the_fix(line, words):
    with pytest.raises(rs.RatesimError, match=f"(?s){words}") as caught:
        rs.Network(rs.Population(2, line, name="cortex", params={"tau": 5 * ms}), dt=1 * ms)
    assert "'cortex'" in str(caught.value)
    assert line in str(caught.value)


def test_a_cycle_is_named_with_its_lines():
    cells = rs.Population(2, "a = p + 1 \n h = relu(a) \n p : 1", name="tub")
    with pytest.raises(rs.RatesimError, match=r"(?s)cycle.*prev") as caught:
        rs.Network(cells, rs.Synapses(cells, cells, "p_post = w * h_pre (summed)", w=1), dt=1)
    for part in ("tub.a", "tub.h", "tub.p", "h = relu(a)", "p_post = w * h_pre"):
        assert part in str(caught.value)


def test_names_never_come_from_the_callers_variables():
    tau = 3  # noqa: F841
    with pytest.raises(rs.RatesimError, match="params="):
        rs.Network(rs.Population(1, "y = tau", name="P"), dt=1)


@pytest.mark.parametrize(
    "text",
    [
        "y = " + "(" * 4000 + "1" + ")" * 4000,
        "y = " + "-" * 9000 + "1",
        "y = 1" + " + t" * 2000,
        "y = 1" + " and t" * 1500,
        "y = " + "1 < " * 2000 + "1",
        "y = t" + " + t" * 10**6,
        "y = (\n" + "t +\n" * 40000,
    ],
    ids=range(7),
)
def test_text_past_the_limits_is_refused(text):
    with pytest.raises(rs.RatesimError, match=r"deep|long|brackets") as caught:
        rs.Population(1, text, name="P")
    assert len(str(caught.value)) < 600


def test_text_at_the_limits_runs(backend):
    chain = "\n".join(f"x{n + 1} = x{n} + 1" for n in range(60))
    result = evaluate(
        f"x0 = t{' + t' * 149} \n y = {'abs(' * 149}t - 1{')' * 149} \n {chain}", backend
    )
    assert (result.x60, result.y) == (60, 1)


PIECES = """x y r tau t dt i N xi xi_a pi ms mV Hz 0 1 2.5 1e400 -1 + - * / ** // % < == and or not
    ( ) ( ) , = : dx/dt dy/dt exp( relu( prev( sum( max( where( clip( rand() sqrt( (shared)
    (summed) (constant) # \\ ' [ ] . _ é if is in None 1j @ ~ ; { }""".split()  # noqa: SIM905
ATOMS = st.sampled_from("x y tau t dt i N xi ms mV 0 1 -2.5 1e400 rand() prev(x) prev(y)".split())  # noqa: SIM905
FORMS = st.sampled_from(
    [f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "/", "**", "%", "<", "or")]
    + ["sum({})", "sqrt({})", "exp({})", "-{}", "where({}, {}, 0)", "minimum({}, {})"]
)
EXPRESSIONS = st.recursive(
    ATOMS, lambda inner: st.builds(str.format, FORMS, inner, inner), max_leaves=6
)
TEXTS = st.one_of(
    st.text(max_size=30),
    st.lists(st.sampled_from([*PIECES, "\n"]), max_size=14).map(" ".join),
    st.builds(
        "dx/dt = ({}) / tau \n y = {} : {}".format,
        EXPRESSIONS,
        EXPRESSIONS,
        st.just("1") | EXPRESSIONS,
    ),
)


def build_or_refuse(text):
    """True if the text gave a model that runs. Any error but a RatesimError gets through."""
    try:
        network = rs.Network(rs.Population(2, text, name="P", params={"tau": 2 * ms}), dt=1 * ms)
    except rs.RatesimError:
        return False
    return network.run(2 * ms, backend="numpy", strict=False).attrs["complete"] == 1


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(TEXTS)
def test_any_text_gives_a_model_or_a_ratesim_error(text):
    assert build_or_refuse(text) in (True, False)
