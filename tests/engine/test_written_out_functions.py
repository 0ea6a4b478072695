"""Transfer functions in their usual spellings, against the same text in 400-digit arithmetic."""

import mpmath
import numpy as np
import pytest
import torch
from support import evaluate

import ratesim as rs

PARAMS = {"a": 1.5, "b": 0.5, "c": 3.0, "k": 2.0}
ANYWHERE = [-2000, -800, -95, -20, -1, -1e-5, 0, 1e-9, 0.02, 0.25, 1, 20, 25, 95, 800, 2000]
POSITIVE = [0, 1e-3, 0.5, 3, 2000]
SPELLINGS = {
    "y = 1 / (1 + exp(-x))": ANYWHERE,
    "y = exp(k * x) / (1 + exp(k * x))": ANYWHERE,
    "y = a / (b + c * exp(-k * (x - 1)))": ANYWHERE,
    "y = a / (2 * exp(-x / k) + 5) - 1 / (1 + exp(a * b))": ANYWHERE,
    "y = (1 + exp(-x))**-1": ANYWHERE,
    "y = 1 / (1 + 10**(-k * x))": ANYWHERE,
    "y = 1 / (1 + c * exp(-x))**(1 / k)": ANYWHERE,
    "y = x / (1 + exp(-k * x))": ANYWHERE,
    "y = 1 / (1 + exp(-x)) / (1 + exp(x - a))": ANYWHERE,
    "y = exp(x) / (1 + exp(x) + exp(-k * x))": ANYWHERE,
    "e = exp(-k * x) \n d = 1 + e \n y = a / d": ANYWHERE,
    "y = (exp(x) - exp(-x)) / (exp(x) + exp(-x))": ANYWHERE,
    "e = exp(2 * x) \n y = (e - 1) / (e + 1)": ANYWHERE,
    "y = log(1 + exp(k * x)) / k": ANYWHERE,
    "e = exp(x) \n y = log1p(e)": ANYWHERE,
    "y = log(b + c * exp(x))": ANYWHERE,
    "y = x / (1 - exp(-k * x))": ANYWHERE,
    "y = k * x / (exp(k * x) - 1)": ANYWHERE,
    "y = x / expm1(x / k)": ANYWHERE,
    "y = (1 - exp(-x)) / x": POSITIVE,
    "y = 1 / (k * exprel(-k * x))": ANYWHERE,
    "y = (k * x - b) / (1 - exp(-c * (k * x - b)))": ANYWHERE,
    "u = k * x - b \n d = 1 - exp(c * b - c * k * x) \n y = a * u / d": ANYWHERE,
    "y = 0.125 * (25 - x) / (exp(3.125 - 0.125 * x) - 1)": ANYWHERE,
    "y = exp(-exp(-k * x))": ANYWHERE,
    "y = a / cosh(x)**2": ANYWHERE,
    "y = a * x**k / (c**k + x**k)": POSITIVE,
    "y = a / (1 + (c / x)**k)": POSITIVE,
    "y = a / (1 + c / x)": POSITIVE,
    "y = a / (1 + (x / c)**(20 * k))": POSITIVE,
    "u = x * (x > 1) \n y = u**b / (c**b + u**b)": [-5, 0, 0.5, 3],
}


def exact(lines, x):
    """The value, and the slopes by x and by each parameter, just beside x."""

    def y(**moved):
        names = {name: getattr(mpmath, name) for name in ("exp", "expm1", "log", "log1p", "cosh")}
        names["exprel"] = lambda u: mpmath.expm1(u) / u
        names |= {name: mpmath.mpf(value) for name, value in PARAMS.items()}
        names["x"] = mpmath.mpf(x) + mpmath.mpf("1e-60")
        names |= {name: names[name] + step for name, step in moved.items()}
        if "exp(-exp" in lines and x < -10:  # too small even to be written down
            return mpmath.mpf(0)
        for line in lines.split("\n"):
            exec(line.strip(), names)
        return names["y"]

    with mpmath.workdps(400):
        step = mpmath.mpf("1e-120")
        return [float(y()), *(float((y(**{n: step}) - y()) / step) for n in ("x", *PARAMS))]


def differentiated(lines, xs, dtype, compile=False):
    params = {name: np.full(len(xs), value) for name, value in PARAMS.items()}
    cells = rs.Population(
        len(xs), f"{lines} \n x : 1", name="P", params=params, trainable=[*PARAMS]
    )
    module = rs.Network(cells, dt=1).to_torch(dtype, compile=compile)
    x = torch.tensor(xs, dtype=getattr(torch, dtype), requires_grad=True)
    y = module(1, {"P.x": x})["P.y"].ravel()
    leaves = [x, *(module[f"P.{name}"] for name in PARAMS)]
    slopes = torch.autograd.grad(y.sum(), leaves, materialize_grads=True)
    return torch.stack([y, *slopes], 1).detach().numpy()


@pytest.mark.parametrize(("lines", "xs"), SPELLINGS.items())
def test_values_and_gradients(lines, xs):
    expected = np.array([exact(lines, x) for x in xs])
    for dtype, tolerance in (("float64", 1e-10), ("float32", 1e-4)):
        rounding = np.finfo(dtype).eps * np.abs(expected[:, :1])
        error = np.abs(differentiated(lines, xs, dtype) - expected)
        assert (error <= tolerance * (1 + np.abs(expected)) + rounding).all()
    values = evaluate(f"{lines} \n x : 1", "numpy", len(xs), params=PARAMS, x=xs).y
    np.testing.assert_allclose(values, expected[:, 0], rtol=1e-11, atol=1e-15)


def test_all_spellings_compile():
    lines = [
        line.replace("y =", f"y{n} =")
        for n, line in enumerate(s for s, xs in SPELLINGS.items() if xs is ANYWHERE)
        if "\n" not in line
    ]
    compiled, plain = (
        evaluate("\n".join([*lines, "x : 1"]), backend, len(ANYWHERE), params=PARAMS, x=ANYWHERE)
        for backend in ("numba", "numpy")
    )
    np.testing.assert_allclose(compiled.to_array(), plain.to_array(), 1e-11, 1e-15, equal_nan=False)


def test_gradients_of_a_traced_block(monkeypatch):
    monkeypatch.setattr(
        "ratesim.backends.torch.blocks.compile_graph",
        lambda graph, device: torch.compile(graph, backend="aot_eager"),
    )
    lines = "e = exp(-k * x) \n y = a / (b + c * e) + x / (1 - e) + log(1 + exp(x))"
    expected = [exact(lines, x) for x in ANYWHERE]
    found = differentiated(lines, ANYWHERE, "float32", compile=True)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_definition_that_is_held_over_a_step_stays_held():
    lines = "dx/dt = 1 / (1 + e) \n e = exp(-x) : 1 (constant over dt)"
    net = rs.Network(rs.Population(1, lines, name="P"), dt=1, method="rk4")
    assert net.run(1, backend="numpy")["final/P"].x.item() == pytest.approx(0.5)


def test_random_formulas_keep_their_values():
    rng = np.random.default_rng(0)
    forms = ["({} + {})", "({} - {})", "{} * {}", "{} / ({})", "exp({})", "exp(-({}))", "({})**2"]
    forms += ["{} / (1 + exp({}))", "{} / (1 - exp({}))", "log({} + exp({}))", "({})**-1"]
    forms += ["{} / (1 + (k / ({}))**k)"]

    def formula(depth):
        if depth == 0:
            return rng.choice(["x", "x", "u", "e", "k", "1", "2.5"])
        return rng.choice(forms).format(*(formula(rng.integers(depth)) for _ in range(2)))

    x, compared = rng.uniform(0.3, 0.9, 4), 0
    for text in (f"x * 0 + {formula(4)}" for _ in range(300)):
        lines = f"y = {text} \n u = k * x - 0.1 \n e = exp(-u) \n x : 1"
        found = evaluate(lines, "numpy", 4, params={"k": 1.7}, x=x).y.values
        names = {"exp": np.exp, "log": np.log, "k": np.float64(1.7), "x": x, "u": 1.7 * x - 0.1}
        try:
            with np.errstate(all="raise"):
                expected = eval(text, names | {"e": np.exp(-names["u"])})
        except ArithmeticError:
            continue
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12, err_msg=text)
        compared += 1
    assert compared > 200
