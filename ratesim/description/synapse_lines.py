"""The equations of a projection: which lines it may have, and what the names in them stand for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from ratesim.description.connection import Site
from ratesim.description.population import Population
from ratesim.equations.expression import Name, call, factors, names, nodes
from ratesim.equations.parser import Equation, Kind, parse_equations
from ratesim.errors import line_error, suggest
from ratesim.units import ONE

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses

SPLITS = ("exc", "inh", "exc_sent", "inh_sent")
End = Literal["pre", "post"]
ENDS: tuple[End, End] = ("pre", "post")
DEGREES: dict[str, End] = {"N_incoming": "post", "N_outgoing": "pre"}
PLAIN_WEIGHTS = Equation(Kind.PARAMETER, "w", None, ONE, frozenset(), "w : 1")


def read_lines(
    text: str, owner: str, post: Population
) -> tuple[dict[str, Equation], Equation | None]:
    """The lines that declare a synapse's own variables, and the summed line."""
    own, summed = {"w": PLAIN_WEIGHTS}, None
    for line in parse_equations(text, owner):
        if "summed" not in line.flags:
            problem, own[line.name] = _declaration_problem(line), line
        elif summed is None:
            problem, summed = _target_problem(line.name, post), line
        else:
            problem = "Synapses have one (summed) line. Put this one in a second Synapses."
        if problem:
            raise line_error(owner, line.line, problem)
    read = (node for line in own.values() for node in nodes(line.expression or Name("")))
    if own["w"].kind is Kind.DEFINITION and call("prev", Name("w")) not in read:
        problem = "'w' is given by w=, so a line for it must be a rule: 'w = prev(w) + ...'."
        raise line_error(owner, own["w"].line, problem)
    return own, summed


def at_end(name: str, site: Site) -> tuple[End, str] | None:
    """The end whose variable a name stands for, and that variable."""
    if name in DEGREES:
        return DEGREES[name], name
    stem, _, suffix = {"i": "i_pre", "j": "i_post"}.get(name, name).rpartition("_")
    for end in ENDS:
        if suffix == end and stem in (*getattr(site, end).population.units, "i", "N"):
            return end, stem
    return None


def summed_from(summed: Equation | None, declared: Mapping[str, Equation]) -> list[str]:
    """The names that reach the summed line, other than by teaching the weights."""
    lines, seen = [summed] if summed else [], ["w"]
    for line in lines:
        for name in names(line.expression) if line.expression else ():
            if name not in seen:
                seen.append(name)
                lines += [declared[name]] if name in declared else []
    return seen


def adds_weights(synapses: "Synapses") -> bool:
    """Whether two synapses of one pair act as one with the sum of their weights."""
    if not (synapses.summed and synapses.summed.expression) or synapses.is_plastic:
        return False
    parts = [f for f in factors(synapses.summed.expression) if "w" in names(f[0])]
    own = [line.expression for line in synapses.declared.values() if line.expression]
    is_plain = not own and not any(map(synapses.reads, ["N", *DEGREES]))
    return parts == [(Name("w"), False)] and is_plain and not synapses.normalize


def _declaration_problem(line: Equation) -> str | None:
    if line.name.endswith(("_pre", "_post")):
        return "Only a line that ends in (summed) may set a variable of a population."
    if line.name == "w" and "shared" in line.flags:
        return "'w' is given by w=, for each synapse, so it cannot be (shared)."
    if line.name in SPLITS:
        return f"'{line.name}' is recorded for all synapses. Rename it."
    return None


def _target_problem(name: str, post: Population) -> str | None:
    """Why a summed line cannot have this name, if it cannot."""
    target = name.removesuffix("_post")
    if name == target:
        return f"A (summed) line sets a variable of '{post.name}', written as 'x_post'."
    if target not in post.declared:
        hint = suggest(target, post.declared)
        return f"'{post.name}' has no line '{target} : unit' to sum into. Add one. {hint}"
    declaration = post.declared[target]
    if post._event and any(statement.name == target for statement in post._event.statements):
        return f"The reset of '{post.name}' sets '{target}', so synapses cannot sum into it."
    if declaration.kind is not Kind.PARAMETER or declaration.flags:
        return (
            f"Only a plain parameter can be summed into, but '{post.name}' has: {declaration.line}"
        )
    return None
