import re

import numpy as np
import pytest
from matplotlib.mathtext import MathTextParser

import ratesim as rs
from ratesim import models, ms
from ratesim.display.latex import LatexPrinter, symbol
from ratesim.equations.syntax import parse_expression


def printed(text):
    return LatexPrinter()(parse_expression(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(-r + relu(I)) / tau", r"\frac{-r + \left[I\right]_+}{\tau}"),
        ("a - (b - c)", r"a - \left(b - c\right)"),
        ("(-2)**x * -y", r"\left(-2\right)^{x}\,\left(-y\right)"),
        ("2 * 3 * (1/2)", r"2 \cdot 3 \cdot \frac{1}{2}"),
        ("1e-7**2", r"\left(1 \cdot 10^{-7}\right)^{2}"),
        ("prev(h) * (t >= 5*ms)", r"h(t - \Delta t)\,\mathbf{1}\left[t \geq 5\,\mathrm{ms}\right]"),
        ("sqrt(abs(x))", r"\sqrt{\left|x\right|}"),
        ("clip(x, 0, inf)", r"\operatorname{clip}\left(x, 0, \infty\right)"),
    ],
)
def test_expressions(text, expected):
    assert printed(text) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tau_m", r"\tau_{m}"),
        ("τ_Ω", r"\tau_{\Omega}"),
        ("lambda_", r"\mathrm{lambda\_}"),
        ("w12_max", r"w_{12,\mathrm{max}}"),
        ("input", r"\mathrm{input}"),
        ("_a__b", r"\mathrm{\_a\_\_b}"),
    ],
)
def test_names(name, expected):
    assert symbol(name) == expected


def random_expression(rng, depth):
    if not depth:
        return str(rng.choice(["a", "b", "c", "2", "-3", "0.5"]))
    left, right = (random_expression(rng, rng.integers(depth)) for _ in range(2))
    forms = ["({}) + ({})", "({}) - ({})", "({}) * ({})", "({}) / ({})", "-({})", "({}) ** 2"]
    return rng.choice(forms).format(left, right)


def test_the_brackets_keep_the_meaning():
    rng, values = np.random.default_rng(0), {"a": 1.3, "b": -0.7, "c": 2.9}
    spellings = {
        r"\left": "", r"\right": "", r"\cdot": "*", r"\,": "*", "^{2}": "**2",
        r"\frac{": "((", "}{": ")/(", "}": "))",
    }  # fmt: skip
    for _ in range(300):
        text = random_expression(rng, 5)
        try:
            expected = eval(text, values)
        except ZeroDivisionError:
            continue
        python = printed(text)
        for latex, plain in spellings.items():
            python = python.replace(latex, plain)
        assert eval(python, values) == pytest.approx(expected), text


def test_a_network_with_a_delay():
    cells = rs.Population(2, "dr/dt = (I - r) / (5*ms) \n y = 2 * r \n I : 1", name="E")
    loop = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=1, delay=2 * ms)
    latex = rs.Network(cells, loop, dt=1 * ms).latex()
    assert latex.splitlines() == [
        r"\begin{aligned}",
        r"& \texttt{E} & \frac{\mathrm{d}r}{\mathrm{d}t} &= \frac{I - r}{5\,\mathrm{ms}} \\",
        r"& & y &= 2\,r \\[1ex]",
        r"& \texttt{E}\_\texttt{to}\_\texttt{E} & I_{\mathrm{post}} &\mathrel{+}= "
        r"\sum_{\mathrm{pre}} w\,r_{\mathrm{pre}}(t - d)",
        r"\end{aligned}",
    ]
    assert latex._repr_latex_() == f"$${latex}$$"


@pytest.mark.parametrize("build", [models.inhibitory_plasticity, models.ring, models.prednet])
def test_matplotlib_can_typeset_each_side(build):
    rows = build().latex().splitlines()[1:-1]
    assert rows
    for row in rows:
        _, _, left, right = re.sub(r"\\\\(\[1ex])?$|\\mathrel", "", row).split("&")
        assert MathTextParser("path").parse(f"${left}{right}$").width > 0
