"""Tell a population's external inputs from its other parameters, by reading its equations.

A time constant or a gain is a parameter too, but no input. An external input is a term that the
equations add to the synaptic input, and that depends on neither a state nor a synapse.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ratesim.errors import RatesimError

LINE = re.compile(r"(?:d(?P<state>\w+)\s*/\s*dt|(?P<name>\w+))\s*(?:=(?!=)(?P<value>[^:]*)|:)")

Term = tuple[int, ast.expr]


@dataclass
class Equations:
    """The names of a population's equations, and their right-hand sides."""

    parameters: set[str] = field(default_factory=set)
    definitions: dict[str, ast.expr] = field(default_factory=dict)
    derivatives: dict[str, ast.expr] = field(default_factory=dict)

    @classmethod
    def read(cls, text: str) -> "Equations":
        """Split text that the engine has already checked."""
        lines: list[str] = []
        for raw in text.splitlines():
            line = raw.partition("#")[0].strip().rstrip("\\")
            if LINE.match(line) or not lines:
                lines.append(line)
            else:
                lines[-1] += " " + line
        found = cls()
        for match in filter(None, map(LINE.match, lines)):
            if match["value"] is None:
                found.parameters.add(match["name"])
            else:
                tree = ast.parse(match["value"].strip(), mode="eval").body
                table = found.derivatives if match["state"] else found.definitions
                table[match["state"] or match["name"]] = tree
        return found

    def reads(self, node: ast.expr) -> set[str]:
        """Every name that an expression depends on, through definitions too."""
        seen: set[str] = set()
        waiting = [node]
        while waiting:
            names = {n.id for n in ast.walk(waiting.pop()) if isinstance(n, ast.Name)} - seen
            seen |= names
            waiting += [self.definitions[name] for name in names if name in self.definitions]
        return seen


def external_inputs(
    population: str, text: str, effects: dict[str, int], summed: set[str], driven: set[str]
) -> dict[str, int]:
    """The external inputs beside the summed variables in `effects`, each with its own effect.

    Parameters
    ----------
    summed
        All the variables that synapses sum into.
    driven
        Entries of `params` that count as inputs, because the run set them.
    """
    equations = Equations.read(text)
    internal = summed | set(equations.derivatives)
    sources = (equations.parameters - summed) | driven | {"t"}

    def is_external(node: ast.expr) -> bool:
        names = equations.reads(node)
        noisy = any(name == "xi" or name.startswith("xi_") for name in names)
        return bool(names & sources) and not names & internal and not noisy

    def terms(node: ast.expr, sign: int = 1) -> Iterator[Term]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            yield from terms(node.left, sign)
            yield from terms(node.right, -sign if isinstance(node.op, ast.Sub) else sign)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            yield from terms(node.operand, -sign)
        elif (name := _name(node)) in equations.definitions and not is_external(node):
            yield from terms(equations.definitions[name], sign)
        else:
            yield sign, node

    found: dict[str, int] = {}
    for tree in [*equations.definitions.values(), *equations.derivatives.values()]:
        for node in ast.walk(tree):
            if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)):
                continue
            added = list(terms(node))
            outside = [(sign, term) for sign, term in added if is_external(term)]
            anchors = [s * effects[_name(term)] for s, term in added if _name(term) in effects]
            scaled = any(_factors(term) & set(effects) for _, term in added)
            for sign, term in outside:
                if anchors and _name(term):
                    found[_name(term)] = sign * anchors[0]
                elif scaled:
                    raise RatesimError(
                        f"In '{population}', '{ast.unparse(term)}' in '{ast.unparse(node)}' looks "
                        "like an external input, but it is not a variable on the scale of the "
                        "synaptic input. Give its value on that scale, as external={'name': "
                        "values}, or leave it out with external=[]."
                    )
    if not summed:
        raise RatesimError(
            f"No synapses sum into '{population}', so its inputs cannot be told from its other "
            "parameters. Name them with external=."
        )
    return found


def _name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _factors(node: ast.expr) -> set[str]:
    """The names that an expression is proportional to."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return _factors(node.left) | _factors(node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _factors(node.left)
    if isinstance(node, ast.UnaryOp):
        return _factors(node.operand)
    return {_name(node)}
