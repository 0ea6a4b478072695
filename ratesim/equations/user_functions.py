"""Functions that a line of the equations defines. Each call is written out where it stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ratesim.equations.expression import Call, Expression, Name, nodes
from ratesim.equations.functions import DRAWS
from ratesim.equations.syntax import CALLED, MAX_DEPTH, TOO_DEEP
from ratesim.errors import RatesimError
from ratesim.units import Unit

MAX_NODES = 20_000


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[str, ...]
    body: Expression
    unit: Unit | None  # of its result, if the line states one
    line: str


@dataclass
class Expansion:
    """`results` gathers the calls whose unit is stated, to be checked where units are known."""

    functions: Mapping[str, Function]
    results: list[tuple[Function, Expression]] = field(default_factory=list)

    def __call__(self, expression: Expression) -> Expression:
        self._room = MAX_NODES
        expanded = self._expand(expression, {}, ())
        pending = [(expanded, 0)]
        while pending:  # an argument counts each time that it is used
            node, depth = pending.pop()
            self._spend(depth)
            pending += [(part, depth + 1) for part in getattr(node, "arguments", ())]
        return expanded

    def _spend(self, depth: int) -> None:
        self._room -= 1
        if self._room < 0:
            raise RatesimError("With its functions written out, this is too long. Use definitions.")
        if depth > MAX_DEPTH:
            raise RatesimError(TOO_DEEP)

    def _expand(
        self, node: Expression, bound: Mapping[str, Expression], within: tuple[str, ...]
    ) -> Expression:
        if not isinstance(node, Call):
            return bound.get(node.name, node) if isinstance(node, Name) else node
        self._spend(len(within))
        arguments = tuple([self._expand(part, bound, within) for part in node.arguments])
        if node.function == "prev" and not isinstance(arguments[0], Name):
            raise RatesimError("prev() takes a variable's name, also as a function's argument.")
        if not node.function.endswith(CALLED):
            return Call(node.function, arguments)
        function = self.functions[node.function.removesuffix(CALLED)]
        if function.name in within:
            raise RatesimError(f"{' -> '.join((*within, function.name))}: a function calls itself.")
        given = dict(zip(function.parameters, arguments, strict=True))
        for name, argument in given.items():
            if self._draws(argument) and self._uses(function, name) > 1:
                raise RatesimError(
                    f"{function.name}() would draw anew at each use of '{name}'. Put the draw in "
                    "a definition, and pass its name."
                )
        result = self._expand(function.body, given, (*within, function.name))
        if function.unit is not None:
            self.results.append((function, result))
        return result

    def _draws(self, expression: Expression) -> bool:
        for node in nodes(expression):
            self._spend(0)
            if isinstance(node, Call) and node.function in DRAWS:
                return True
        return False

    @staticmethod
    def _uses(function: Function, name: str) -> int:
        return sum(node == Name(name) for node in nodes(function.body))
