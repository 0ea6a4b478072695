"""Expression trees as Python source."""

import keyword
import re
from collections.abc import Callable

from ratesim.equations.expression import Call, Expression, Number, call
from ratesim.equations.functions import ARITHMETIC, COMPARISONS

_PRECEDENCE = {"add": 1, "sub": 1, "mul": 2, "div": 2, "mod": 2, "neg": 3}
_RENAMED = {"abs": "absolute", "int": "trunc", "pow": "power"}


def literal(number: Number) -> str:
    return re.sub("(inf|nan)", r"math.\1", repr(float(number.value)))


class Printer:
    """Notes the functions that it uses, so that the module can import just those."""

    def __init__(self) -> None:
        self.functions: set[str] = set()

    def source(
        self, expression: Expression, leaf: Callable[[Expression], str], outer: int = 0
    ) -> str:
        if isinstance(expression, Number):
            return f"real({literal(expression)})"
        if not isinstance(expression, Call):
            return leaf(expression)
        function, arguments = expression.function, expression.arguments
        match expression:
            case Call("float32", (Call("sin" | "cos" as wave, (angle,)),)):  # twice as fast
                return self.source(call(wave, call("float32", call("within_turn", angle))), leaf)
            case Call("float32" | "float64", (value,)):
                return f"{function.replace('float32', 'real')}({self.source(value, leaf)})"
        if function in COMPARISONS:
            left, right = (self.source(argument, leaf, 1) for argument in arguments)
            return f"real({left} {COMPARISONS[function]} {right})"
        if level := _PRECEDENCE.get(function):
            first = self.source(arguments[0], leaf, level)
            if function == "neg":
                text = f"-{first}"
            else:  # floats are not associative, so the right side keeps its brackets
                text = (
                    f"{first} {ARITHMETIC[function]} {self.source(arguments[1], leaf, level + 1)}"
                )
            return f"({text})" if level < outer else text
        parts = [self.source(argument, leaf) for argument in arguments]
        exponent = arguments[-1].value if isinstance(arguments[-1], Number) else None
        if function == "pow" and exponent is not None and exponent in range(-8, 9):
            function, parts[1] = "integer_power", str(int(exponent))
        self.functions.add(name := _RENAMED.get(function, function))
        return f"{name}({', '.join(parts)})"


class Names:
    """Identifiers like the model's own names. Only ASCII letters and digits get through."""

    def __init__(self, taken: set[str]) -> None:
        self._taken, self._given = set(taken), dict[object, str]()

    def of(self, key: object, wish: str) -> str:
        if key not in self._given:
            stem = "_".join(re.findall(r"[A-Za-z0-9]+", wish))[:60]
            stem = stem if stem[:1].isalpha() and not keyword.iskeyword(stem) else f"v_{stem}"
            name, number = stem, 1
            while name in self._taken:
                number += 1
                name = f"{stem}_{number}"
            self._taken.add(name)
            self._given[key] = name
        return self._given[key]

    def anonymous(self, source: str) -> str:
        """The source with a number for each name that was given out, in the order of their use."""
        given, numbers = set(self._given.values()), dict[str, int]()
        return re.sub(
            r"[A-Za-z]\w*",
            lambda m: f"@{numbers.setdefault(m[0], len(numbers))}" if m[0] in given else m[0],
            source,
        )


def comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else " " for c in text)[:400]
