"""Bounds on the value of an expression, and on its slope."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from ratesim.equations.expression import Call, Expression, Name, Number, call
from ratesim.equations.functions import COMPARISONS
from ratesim.equations.signs.cell import Cell
from ratesim.equations.signs.intervals import (
    ANY,
    NEGATIVE,
    NOTHING,
    POSITIVE,
    RISING,
    Interval,
    apply,
    hull,
    inverse,
    negated,
    plus,
    point,
    power,
    times,
)
from ratesim.equations.signs.scan import direction

Kicks = Sequence[tuple[Expression, Interval]]

_LINEAR = ("add", "sub", "neg")
_GATES = ("relu", "minimum", "maximum", "clip", "where", "sign", "floor", "ceil", *COMPARISONS)
_ONE = point(1.0)


class Bounds:
    """A cell in which `given` bounds every name that is not a definition.

    `pins` hold names, or parts of an expression, within narrower bounds.
    """

    def __init__(self, cell: Cell, given: Callable[[str], Interval], pins: Kicks = ()) -> None:
        self.cell, self._given, self._pins = cell, given, pins
        self._values: dict[str, Interval] = {}

    def pin(self, node: Expression, within: Interval) -> "Bounds":
        return Bounds(self.cell, self._given, [(node, within), *self._pins])

    def value(self, node: Expression) -> Interval:
        for pinned, within in self._pins:
            if node == pinned:
                return within
        match node:
            case Number(value):
                return point(value)
            case Name(name):
                if name not in self._values:
                    self._values[name] = self._named(name)
                return self._values[name]
            case Call("mul", (left, right)) if left == right:
                return power(self.value(left), point(2.0))
            case Call("where", (Call("gt" | "ge" | "lt" | "le" as test, (x, Number(at))), a, b)):
                low, high = self.value(x)
                above, below = (a, b) if test in ("gt", "ge") else (b, a)
                if low < at < high and len(self._pins) < 4:  # each branch sees its own side only
                    upper = self.pin(x, Interval(at, high)).value(above)
                    return hull([*upper, *self.pin(x, Interval(low, at)).value(below)])
        assert isinstance(node, Call)
        return apply(node.function, *map(self.value, node.arguments))

    def slope(self, node: Expression, name: str) -> Interval:
        """Exact along a linear path. Through a transfer function, only its sign is kept."""
        return Response(self, [(Name(name), _ONE)]).of(node)

    def is_linear(self, node: Expression, name: str) -> bool:
        return Response(self, [(Name(name), _ONE)]).is_linear(node)

    def _named(self, name: str) -> Interval:
        if name in self.cell.others:
            term, count = self.cell.others[name]
            return times(self.value(term), point(count))
        line = self.cell.definitions.get(name)
        found = self._given(name) if line is None else self.value(line)
        if name in self.cell.imposed and name not in self.cell.rates:
            return hull([*found, *self.cell.imposed[name]])
        return found


class Response:
    """To small changes of the given sizes, in names or in whole parts of an expression.

    `flat` is a call that passes no change on, such as a relu below its threshold.
    """

    def __init__(self, bounds: Bounds, kicks: Kicks, flat: Expression | None = None) -> None:
        self._bounds, self._kicks, self._flat, self._value = bounds, kicks, flat, bounds.value
        self._kicked = [node for node, _ in kicks]
        self._slopes: dict[int, Interval] = {}  # by identity, since a tree is slow to hash
        self._varies: dict[int, bool] = {}
        self._linear: dict[int, bool] = {}
        self._seen: list[Expression] = []  # so that no identity is used twice
        self.gates: list[Call] = []  # the calls on the way that may be flat
        self.switches: list[tuple[Expression, Interval]] = []  # factors and tests that may cut it

    def of(self, node: Expression) -> Interval:
        if node in self._kicked:
            return self._kicks[self._kicked.index(node)][1]
        if node == self._flat or not self.varies(node):
            return NOTHING
        if id(node) not in self._slopes:
            is_call = isinstance(node, Call)
            slope = self._by_rule(node) if is_call else self.of(self._parts(node)[0])
            if is_call and slope.sign is None and not self.is_linear(node):
                slope = self._by_evidence(node)
            if isinstance(node, Call) and node.function in _GATES:
                self.gates.append(node)
            self._slopes[id(node)] = slope
        return self._slopes[id(node)]

    def varies(self, node: Expression) -> bool:
        if id(node) not in self._varies:
            found = node in self._kicked or any(map(self.varies, self._parts(node)))
            self._varies[id(node)] = found
            self._seen.append(node)
        return self._varies[id(node)]

    def is_linear(self, node: Expression) -> bool:
        if node in self._kicked or not self.varies(node):
            return True
        if id(node) not in self._linear:
            parts = self._parts(node)
            function = node.function if isinstance(node, Call) else "add"
            self._linear[id(node)] = all(map(self.is_linear, parts)) and (
                function in _LINEAR
                or (function in ("mul", "div") and not self.varies(parts[1]))
                or (function in ("mul", "where") and not self.varies(parts[0]))
            )
        return self._linear[id(node)]

    def _parts(self, node: Expression) -> tuple[Expression, ...]:
        if isinstance(node, Name) and node.name in self._bounds.cell.definitions:
            return (self._bounds.cell.definitions[node.name],)
        return node.arguments if isinstance(node, Call) else ()

    def _by_rule(self, node: Expression) -> Interval:
        assert isinstance(node, Call)
        slopes = [self.of(argument) for argument in node.arguments]
        if node.function == "where" and slopes[0] == NOTHING:
            self.switches += [(node.arguments[0], side) for side in (NOTHING, _ONE)]
            return apply("where", self._value(node.arguments[0]), *slopes[1:])
        terms = [times(s, self._partial(node, n)) for n, s in enumerate(slopes) if s != NOTHING]
        return reduce(plus, terms, NOTHING)

    def _partial(self, node: Call, position: int) -> Interval:
        """Values are looked up only where they decide, so that most cells need no state's range."""
        function, arguments, is_first = node.function, node.arguments, position == 0
        if function in _LINEAR:
            return _ONE if function == "add" or (function == "sub" and is_first) else negated(_ONE)
        if function == "mul":
            self.switches.append((arguments[1 - position], NOTHING))
            return self._value(arguments[1 - position])
        if function == "div" and is_first:
            return inverse(self._value(arguments[1]))
        if function == "div":
            return times(NEGATIVE, self._value(arguments[0]))
        if function == "pow" and is_first:
            base, exponent = map(self._value, arguments)
            return times(exponent, power(base, plus(exponent, negated(_ONE))))
        if function == "pow":
            return times(POSITIVE, self._value(call("log", arguments[0])))
        if function in ("abs", "cosh"):
            return times(POSITIVE, apply("sign", self._value(arguments[0])))
        if function in ("gt", "ge", "lt", "le"):
            return POSITIVE if is_first == (function in ("gt", "ge")) else NEGATIVE
        if function == "arccos":
            return NEGATIVE
        return POSITIVE if function in RISING or function == "tan" else ANY

    def _by_evidence(self, node: Expression) -> Interval:
        """Scan the node as a function of the largest part through which the variable acts."""
        inner = next(filter(self._is_only_route_in(node), self._path(node)), None)
        if inner is None:
            alone = (Response(self._bounds, [kick], self._flat).of(node) for kick in self._kicks)
            return reduce(plus, alone)
        if self.of(inner).sign is None or Response(self._bounds, [(inner, _ONE)]).is_linear(node):
            return ANY
        lines: dict[Expression, Expression] = {}
        others: dict[Expression, Interval] = {}
        pending = [node]
        while pending:
            part = pending.pop()
            if part == inner or part in lines:
                continue
            if isinstance(part, Name) and self._parts(part):
                lines[part] = self._parts(part)[0]
            elif isinstance(part, Name):
                others[part] = self._value(part)
            pending += self._parts(part)
        facts = tuple(lines.items()), tuple(others.items())
        found = direction(node, inner, ANY, *facts)  # which holds for any input, and is remembered
        if found.sign is None and (within := self._value(inner)) != ANY and not within.is_point:
            found = direction(node, inner, hull(within), *facts)
        return times(found, self.of(inner))

    def _path(self, node: Expression) -> Iterator[Expression]:
        while node not in self._kicked:
            node = next(filter(self.varies, self._parts(node)))
            yield node

    def _is_only_route_in(self, whole: Expression) -> Callable[[Expression], bool]:
        def test(part: Expression) -> bool:
            seen, pending = set(), [whole]
            while pending:
                node = pending.pop()
                if node == part or id(node) in seen or not self.varies(node):
                    continue
                if node in self._kicked:
                    return False
                seen.add(id(node))
                pending += self._parts(node)
            return True

        return test
