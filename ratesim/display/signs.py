"""What a projection does to its target when its source grows more active."""

from dataclasses import replace
from enum import StrEnum
from typing import Any

import numpy as np
import scipy.sparse

from ratesim.description.synapses import Synapses
from ratesim.equations.effect import EffectReader, UnclearEffect
from ratesim.equations.expression import (
    Call,
    Expression,
    Name,
    Number,
    factors,
    map_leaves,
    names,
    nodes,
)
from ratesim.equations.parser import Kind

_NOT_MONOTONIC = {"sin", "cos", "tan", "cosh", "abs", "mod", "eq", "ne", "arccos", "arctan2"}
_NEVER_NEGATIVE = {"exp", "exprel", "relu", "sigmoid", "softplus", "abs", "sqrt", "cosh"}
_KEEP_SIGN = {"tanh", "sinh", "arctan", "erf", "sign", "prev", "expm1"}
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne"}


class Action(StrEnum):
    EXCITATORY = "excitatory"
    INHIBITORY = "inhibitory"
    MIXED = "both signs"
    VARYING = "sign depends on the state"
    NONE = "delivers nothing"


def value_range(values: Any) -> tuple[float, float]:
    """The smallest and the largest value, without a copy of a large array."""
    if scipy.sparse.issparse(values):
        values = values.data if values.format in ("csr", "csc", "coo") else values.tocoo().data
    values = np.asarray(values)
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def action(synapses: Synapses) -> Action:
    """The product of `effect` and the signs of the weights and of the summand's other factors."""
    if synapses.summed is None or synapses.summed.expression is None:
        return Action.NONE
    reader, signs = _SignReader(synapses), {synapses.effect}
    for factor, divides in factors(reader.expanded(synapses.summed.expression)):
        found = reader.slope(factor, divides) if reader.sources(factor) else reader.signs(factor)
        if found is None:
            return Action.VARYING
        signs = {sign * other for sign in signs for other in found}
    if len(signs) != 1:
        return Action.MIXED if signs else Action.NONE
    return Action.EXCITATORY if signs == {1} else Action.INHIBITORY


class _SignReader:
    """Signs are a set of +1 and -1, which is empty for zero, or None where they cannot be told."""

    def __init__(self, synapses: Synapses) -> None:
        self.synapses = synapses

    def expanded(self, expression: Expression, depth: int = 0) -> Expression:
        """With the synapse's own definitions written out."""

        def write_out(leaf: Expression) -> Expression:
            line = self.synapses.declared.get(leaf.name) if isinstance(leaf, Name) else None
            if line and line.kind is Kind.DEFINITION and line.expression and depth < 4:
                return self.expanded(line.expression, depth + 1)
            return leaf

        return map_leaves(expression, write_out)

    def sources(self, expression: Expression) -> list[str]:
        """The names that carry the sending unit's activity."""
        sent = [name for name in names(expression) if name.endswith("_pre")]
        return [name for name in sent if self._fixed_value(name) is None]

    def slope(self, factor: Expression, divides: bool) -> set[int] | None:
        """How a factor changes as the sending unit's variables rise."""
        if any(isinstance(n, Call) and n.function in _NOT_MONOTONIC for n in nodes(factor)):
            return None
        assert self.synapses.summed is not None
        fixed = {name: self.signs(Name(name)) for name in names(factor)}
        if any(signs == {1, -1} for signs in fixed.values()):
            return {1, -1}
        negative = [name for name, signs in fixed.items() if signs == {-1}]
        line = replace(self.synapses.summed, expression=factor, name="(factor)")
        try:
            reader = EffectReader({line.name: line}, negative)
            slopes = {reader.effect(name) * (-1 if divides else 1) for name in self.sources(factor)}
        except UnclearEffect:
            return None
        return slopes if len(slopes) == 1 else None

    def signs(self, expression: Expression) -> set[int] | None:
        """The signs of a value. A lone variable, such as a rate or a gate, counts as positive."""
        match expression:
            case Number(value):
                return _signs_of(value)
            case Name(name):
                fixed = self._fixed_value(name)
                return {1} if fixed is None else _signs_of(fixed)
            case Call(function) if function in _NEVER_NEGATIVE | _TESTS:
                return {1}
            case Call("pow", (_, Number(exponent))) if exponent % 2 == 0:
                return {1}
            case Call(function, (first, *_)) if function in _KEEP_SIGN | {"pow", "int"}:
                return self.signs(first)
            case Call("neg", (operand,)):
                return self.signs(Call("mul", (Number(-1.0), operand)))
            case Call("sub", (left, right)):
                return self.signs(Call("add", (left, Call("neg", (right,)))))
            case Call("mul" | "div" | "add" as function, (left, right)):
                return self._joined(function, left, right)
        return None

    def _joined(self, function: str, left: Expression, right: Expression) -> set[int] | None:
        first, second = self.signs(left), self.signs(right)
        if first is None or second is None:
            return None
        if function != "add":
            return {one * other for one in first for other in second}
        # In a driving force such as E_rev - v_post, v is no rate, and may well be negative.
        reads_target = any(
            name.endswith("_post") and self._fixed_value(name) is None
            for name in names(left) + names(right)
        )
        return None if reads_target or len(first | second) > 1 else first | second

    def _weights(self) -> np.ndarray:
        """Weights that have yet to learn take the sign that Dale's law will hold them to."""
        synapses, owner = self.synapses, self.synapses.tied_to or self.synapses
        weights = synapses.connection.weights
        if (owner.kind("w") is Kind.STATE or "w" in owner.trainable) and not weights.any():
            signs = synapses.weight_signs(synapses.connection)
            return weights if signs is None else signs
        return weights

    def _fixed_value(self, name: str) -> Any:
        """The weights, or a parameter's value. None for anything else."""
        synapses = self.synapses
        if name == "w":
            return self._weights()
        stem, _, end = name.rpartition("_")
        if name not in synapses.units and end in ("pre", "post"):
            population = getattr(synapses.site, end).population
            # A declared parameter of a population is as likely to be an input.
            return None if stem in population.declared else population.stored.get(stem)
        return synapses.stored.get(name) if synapses.kind(name) is Kind.PARAMETER else None


def _signs_of(values: Any) -> set[int]:
    low, high = value_range(values)
    return {sign for sign, found in ((1, high > 0), (-1, low < 0)) if found}
