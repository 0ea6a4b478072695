"""Equations as LaTeX, printed from their trees with the terms in the order they were written."""

import math
import re
import unicodedata
from enum import IntEnum

from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.synapses import Synapses
from ratesim.equations.expression import Call, Expression, Name, Number
from ratesim.equations.parser import Equation, Kind
from ratesim.equations.syntax import CALLED

_GREEK = frozenset(
    """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega
    """.split()  # noqa: SIM905
)
_RELATIONS = {"lt": "<", "le": r"\leq", "gt": ">", "ge": r"\geq", "eq": "=", "ne": r"\neq"}
_ENCLOSING = {
    "relu": (r"\left[", r"\right]_+"),
    "abs": (r"\left|", r"\right|"),
    "floor": (r"\left\lfloor ", r"\right\rfloor"),
    "ceil": (r"\left\lceil ", r"\right\rceil"),
    "mean": (r"\left\langle ", r"\right\rangle"),
}


class Latex(str):
    """LaTeX source for math mode. A notebook shows it typeset."""

    def _repr_latex_(self) -> str:
        return f"$${self}$$"


class _Binding(IntEnum):
    """How tightly a printed term holds together."""

    SUM = 1  # and anything with a leading minus
    PRODUCT = 2
    POWER = 3  # and fractions, which need brackets only as a base
    ATOM = 4


def as_latex(model: Model) -> Latex:
    """One `aligned` block, with each object's name beside its first equation."""
    blocks = []
    for name, owner in model.objects.items():
        if rows := _rows(owner):
            label = r"\texttt{" + name.replace("_", r"}\_\texttt{") + "}"
            blocks.append(f"& {label} & " + " \\\\\n& & ".join(rows))
    return Latex("\\begin{aligned}\n" + " \\\\[1ex]\n".join(blocks) + "\n\\end{aligned}")


def _rows(owner: Population | Synapses) -> list[str]:
    lines: list[Equation | None] = [*owner.declared.values()]
    printer = LatexPrinter()
    if isinstance(owner, Synapses):
        lines, printer = [owner.summed, *lines], LatexPrinter(_delayed_names(owner))
    rows = [
        f"{symbol(name)}({', '.join(map(symbol, f.parameters))}) &= {printer(f.body)}"
        for name, f in owner._functions.items()
    ]
    rows += [printer.equation(line) for line in lines if line and line.written is not None]
    for name, link in owner._links.items():
        source = repr(link.source).replace("_", r"}\_\texttt{")
        rows.append(rf"{symbol(name)} &= {{{symbol(link.variable)}}}^{{\texttt{{{source}}}}}")
    return rows + (_limit_rows(owner, printer) if isinstance(owner, Population) else [])


def _limit_rows(population: Population, printer: "LatexPrinter") -> list[str]:
    rows = [
        rf"{symbol(name)} &\in \left[{_number(low)[0]}, {_number(high)[0]}\right]"
        for name, (low, high) in population._limits.items()
    ]
    if event := population._event:
        test = printer(event.condition.written or Name(""))
        rows += [
            rf"{symbol(line.name)} &\leftarrow {printer(line.written)} \quad \mathrm{{if}}\ {test}"
            for line in event.statements
            if line.written
        ]
    return rows


def _delayed_names(synapses: Synapses) -> frozenset[str]:
    if synapses.delay is None:
        return frozenset()
    return frozenset(f"{name}_pre" for name in synapses.site.pre.population.units)


def symbol(name: str) -> str:
    """`tau_m` as a Greek letter with a subscript, and a word upright."""
    base, *indices = name.split("_")
    if not base or not all(indices):
        return r"\mathrm{" + name.replace("_", r"\_") + "}"
    if numbered := re.fullmatch(r"(\D+)(\d+)", base):
        base, indices = numbered[1], [numbered[2], *indices]
    return _word(base) + ("_{" + ",".join(map(_word, indices)) + "}" if indices else "")


def _word(word: str) -> str:
    if len(word) == 1 and (greek := unicodedata.name(word, "").split())[:1] == ["GREEK"]:
        spelt = greek[-1].lower().replace("lamda", "lambda")
        spelt = spelt.title() if word.isupper() else spelt
        word = spelt if spelt in _GREEK else word
    if word in _GREEK:
        return f"\\{word}"
    return word if len(word) == 1 or word.isdigit() else rf"\mathrm{{{word}}}"


class LatexPrinter:
    """Prints expressions. The names in `delayed` are read one delay ago."""

    def __init__(self, delayed: frozenset[str] = frozenset()) -> None:
        self.delayed = delayed

    def equation(self, line: Equation) -> str:
        assert line.written is not None
        left = symbol(line.name)
        if "summed" in line.flags:
            term = self(line.written, _Binding.PRODUCT)
            return rf"{left} &\mathrel{{+}}= \sum_{{\mathrm{{pre}}}} {term}"
        if line.kind is Kind.STATE:
            left = rf"\frac{{\mathrm{{d}}{left}}}{{\mathrm{{d}}t}}"
        return f"{left} &= {self(line.written)}"

    def __call__(self, expression: Expression, needed: _Binding = _Binding.SUM) -> str:
        text, binding = self._print(expression)
        return text if binding >= needed else rf"\left({text}\right)"

    def _print(self, expression: Expression) -> tuple[str, _Binding]:
        match expression:
            case Number(value):
                return _number(value)
            case Name("dt"):
                return r"\Delta t", _Binding.POWER
            case Name("inf"):
                return _number(math.inf)
            case Name(name):
                return symbol(name) + ("(t - d)" if name in self.delayed else ""), _Binding.ATOM
            case Call("prev", (Name(name),)):
                earlier = "t - d" if name in self.delayed else "t"
                return rf"{symbol(name)}({earlier} - \Delta t)", _Binding.ATOM
            case Call("add" | "sub" as function, (left, right)):
                sign = "+" if function == "add" else "-"
                return f"{self(left)} {sign} {self(right, _Binding.PRODUCT)}", _Binding.SUM
            case Call("neg", (operand,)):
                return f"-{self(operand, _Binding.PRODUCT)}", _Binding.SUM
            case Call("mul", (left, right)):
                return self._product(left, right)
            case Call("div", (left, right)):
                return rf"\frac{{{self(left)}}}{{{self(right)}}}", _Binding.POWER
            case Call("mod", (left, right)):
                left_text, right_text = self(left, _Binding.POWER), self(right, _Binding.POWER)
                return rf"\left({left_text} \bmod {right_text}\right)", _Binding.ATOM
            case Call("pow", (base, exponent)):
                return f"{self(base, _Binding.ATOM)}^{{{self(exponent)}}}", _Binding.POWER
        assert isinstance(expression, Call)
        return self._function(expression.function, [self(a) for a in expression.arguments])

    def _product(self, left: Expression, right: Expression) -> tuple[str, _Binding]:
        is_sum = isinstance(left, Call) and left.function in ("add", "sub")
        first = self(left, _Binding.PRODUCT if is_sum else _Binding.SUM)
        second = self(right, _Binding.PRODUCT)
        # Side by side, 2 and 3 would read as 23, and 2 and a half as a mixed number.
        joint = r" \cdot " if re.match(r"\d|\\frac", second) else r"\,"
        return first + joint + second, _Binding.SUM if first[0] == "-" else _Binding.PRODUCT

    def _function(self, function: str, arguments: list[str]) -> tuple[str, _Binding]:
        if function in _RELATIONS:
            test = f" {_RELATIONS[function]} ".join(arguments)
            return rf"\mathbf{{1}}\left[{test}\right]", _Binding.ATOM
        if function in _ENCLOSING:
            opening, closing = _ENCLOSING[function]
            return f"{opening}{arguments[0]}{closing}", _Binding.ATOM
        if function.endswith(CALLED):
            name = symbol(function.removesuffix(CALLED))
            return rf"{name}\left({', '.join(arguments)}\right)", _Binding.ATOM
        if function == "sqrt":
            return rf"\sqrt{{{arguments[0]}}}", _Binding.POWER
        return rf"\operatorname{{{function}}}\left({', '.join(arguments)}\right)", _Binding.ATOM


def _number(value: float) -> tuple[str, _Binding]:
    digits, _, exponent = f"{value:.15g}".replace("inf", r"\infty").partition("e")
    binding = _Binding.SUM if digits[0] == "-" else _Binding.PRODUCT if exponent else _Binding.ATOM
    return (rf"{digits} \cdot 10^{{{int(exponent)}}}" if exponent else digits), binding
