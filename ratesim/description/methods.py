"""Choose an integration method from the equations, where the user names none."""

from collections.abc import Collection, Iterable
from itertools import combinations

from ratesim.description.population import Population
from ratesim.description.synapses import Synapses
from ratesim.equations.functions import is_noise
from ratesim.equations.parser import Kind
from ratesim.equations.signs.cell import WHITE, Cell
from ratesim.equations.signs.intervals import ANY, point
from ratesim.equations.signs.slopes import Bounds
from ratesim.units import Unit


def choose_method(
    objects: Iterable[Population | Synapses], time: Unit, summed: Collection[str]
) -> str:
    """Euler, unless it would read noise as Ito's, or feed an oscillation within a cell."""
    cells = {owner: owner.cell(time) for owner in objects}
    if any(_has_multiplicative_noise(owner, cell, summed) for owner, cell in cells.items()):
        return "heun"
    if not any(_has_loop(cell) for owner, cell in cells.items() if isinstance(owner, Population)):
        return "euler"
    return "heun" if any(_noises(cell, cell.reads) for cell in cells.values()) else "rk4"


def _noises(cell: Cell, lines: Iterable[str]) -> set[str]:
    read = (name for line in lines for name in cell.reads.get(line, ()))
    return {name for name in read if is_noise(name.removeprefix(WHITE))}


def _has_loop(cell: Cell) -> bool:
    before = {state: cell.upstream([state]) for state in cell.rates}
    return any(a in before[b] and b in before[a] for a, b in combinations(cell.rates, 2))


def _has_multiplicative_noise(
    owner: Population | Synapses, cell: Cell, summed: Collection[str]
) -> bool:
    def moves(name: str) -> bool:
        if isinstance(owner, Synapses) and (found := owner.split_name(name)):
            return getattr(owner.site, found[0]).population.kind(found[1]) is not Kind.PARAMETER
        return name in cell.rates or name in owner._links or f"{owner.name}.{name}" in summed

    bounds = Bounds(cell, lambda name: ANY if moves(name) else point(1.37))  # any plain value
    noises = _noises(cell, cell.reads)
    return any(
        bounds.is_linear(rate, noise) and not bounds.slope(rate, noise).is_point
        for rate in cell.rates.values()
        for noise in noises
    )
