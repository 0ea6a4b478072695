"""Tell a population's external inputs from its other parameters, by reading its equations.

A time constant or a gain is a parameter too, but no input. An external input is a term that the
equations add to the synaptic input, and that depends on no state, synapse or noise.
"""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ratesim.analyses.labelled import population_attrs, value_of
from ratesim.equations.expression import Call, Expression, Name, Number, factors, nodes
from ratesim.equations.functions import ARITHMETIC, DRAWS, is_noise
from ratesim.equations.parser import Kind, parse_equations
from ratesim.errors import RatesimError
from ratesim.units import UNIT_NAMES, conversion, mV, parse_unit, registry, unit_label

OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0 * x),
    **{name: getattr(np, name) for name in ("sin", "cos", "exp", "tanh", "sqrt", "abs")},
}
ADVICE = (
    "Give its values, as external={'name': values}, or leave it out with external=[]. A term is "
    "found by itself when it is a recorded variable that is added to the summed variable."
)


class ExternalInputs:
    """The external inputs of one recorded population."""

    def __init__(self, rec: xr.DataTree, population: str, summed: set[str]) -> None:
        self.rec, self.population = rec, population
        equations = parse_equations(population_attrs(rec, population)["equations"], population)
        self.declared = {equation.name: equation for equation in equations}
        self.definitions = {
            equation.name: equation.expression
            for equation in equations
            if equation.kind is Kind.DEFINITION and equation.expression is not None
        }
        self.states = {equation.name for equation in equations if equation.kind is Kind.STATE}
        self.internal = summed | self.states

    def beside(self, effects: dict[str, int]) -> dict[str, xr.DataArray]:
        """What is added to the summed variables in `effects`, positive where it excites."""
        found: dict[str, xr.DataArray] = {}
        lines = [equation.expression for equation in self.declared.values() if equation.expression]
        for node in (node for line in lines for node in nodes(line)):
            if not (isinstance(node, Call) and node.function in ("add", "sub")):
                continue
            terms = list(self._terms(node))
            anchors = [(s, t.name) for s, t in terms if isinstance(t, Name) and t.name in effects]
            scaled = any((Name(name), False) in factors(t) for _, t in terms for name in effects)
            for sign, term in terms:
                if not scaled or not self._is_external(term) or _text(term) in found:
                    continue
                if not anchors:
                    raise self._unreadable(term, "it is on another scale than the synaptic input")
                anchor_sign, target = anchors[0]
                found[_text(term)] = self._values(
                    term, sign * anchor_sign * effects[target], target
                )
        return found

    def _is_external(self, node: Expression, seen: frozenset[str] = frozenset()) -> bool:
        for part in nodes(node):
            if isinstance(part, Call) and part.function in DRAWS:
                return False
            if not isinstance(part, Name):
                continue
            if part.name in self.internal or part.name in seen or is_noise(part.name):
                return False
            definition = self.definitions.get(part.name)
            if definition and not self._is_external(definition, seen | {part.name}):
                return False
        return True

    def _terms(self, node: Expression, sign: int = 1) -> Iterator[tuple[int, Expression]]:
        match node:
            case Call("sub", (Name(a), Name(b))) if self._is_leak(a, b) or self._is_leak(b, a):
                return
            case Call("add" | "sub" as function, (left, right)):
                yield from self._terms(left, sign)
                yield from self._terms(right, -sign if function == "sub" else sign)
            case Call("neg", (operand,)):
                yield from self._terms(operand, -sign)
            case Name(name) if name in self.definitions and not self._is_external(node):
                yield from self._terms(self.definitions[name], sign)
            case _:
                yield sign, node

    def _is_leak(self, constant: str, state: str) -> bool:
        """Whether a difference is like E_L - v, whose constant is a resting potential."""
        is_voltage = state in self.states and conversion(self.declared[state].unit, mV) is not None
        return is_voltage and constant not in self.declared

    def _values(self, term: Expression, sign: int, target: str) -> xr.DataArray:
        unit = self.declared[target].unit
        values = self._evaluated(term, term)
        magnitudes = registry.Quantity(values.data).to(unit).magnitude
        result = values.copy(data=np.asarray(sign * magnitudes, float))
        result.attrs = {"units": unit_label(unit)}
        return result

    def _evaluated(self, node: Expression, term: Expression) -> xr.DataArray:
        """Labelled quantities, so that a term may mix units."""
        match node:
            case Number(value):
                return xr.DataArray(value)
            case Name("pi"):
                return xr.DataArray(np.pi)
            case Name(name) if name in UNIT_NAMES and name not in self.declared:
                return xr.DataArray(registry.Quantity(np.array(1.0), name))
            case Name(name) if name not in ("t", "dt", "i", "N"):
                values = value_of(self.rec, self.population, name)
                unit = parse_unit(values.attrs.get("units", "1"))
                return values.copy(data=registry.Quantity(values.values, unit))
            case Call(function, arguments) if function in OPERATIONS:
                parts = [self._evaluated(argument, term) for argument in arguments]
                return xr.apply_ufunc(OPERATIONS[function], *parts, dask="allowed")
        raise self._unreadable(term, "it is not recorded as a variable")

    def _unreadable(self, term: Expression, reason: str) -> RatesimError:
        return RatesimError(
            f"In '{self.population}', '{_text(term)}' is an external input, but {reason}. {ADVICE}"
        )


def _text(node: Expression, nested: bool = False) -> str:
    match node:
        case Call(function, (left, right)) if function in ARITHMETIC:
            text = f"{_text(left, True)} {ARITHMETIC[function]} {_text(right, True)}"
            return f"({text})" if nested and function in ("add", "sub") else text
        case Call(function, arguments):
            return f"{'-' if function == 'neg' else function}({', '.join(map(_text, arguments))})"
        case Number(value):
            return f"{value:g}"
    return getattr(node, "name", "")
