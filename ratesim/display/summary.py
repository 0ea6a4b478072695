"""The facts about a network, and their layout as plain text and as HTML."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ratesim.description.actions import action
from ratesim.description.component import UNBOUNDED, Bounds
from ratesim.description.judge import value_range
from ratesim.description.low_rank import LowRank
from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.signs import Signs
from ratesim.description.synapses import Synapses
from ratesim.description.wiring import Convolution, Dense, Implicit
from ratesim.equations.parser import Kind
from ratesim.plan.ordering import in_order
from ratesim.plan.program import Assign
from ratesim.plan.system import System
from ratesim.units import ONE, Unit, split_unit, unit_label

WIDTH = 100


@dataclass(frozen=True)
class Section:
    title: str
    equations: Sequence[str]
    facts: dict[str, str]  # an empty one is left out


def evaluation_order(system: System) -> tuple[str, ...]:
    """The names of what a step computes before the states advance, in the engine's own order."""
    return tuple(rule.target.name for rule in in_order(system.rules) if isinstance(rule, Assign))


def as_text(model: Model, order: Sequence[str]) -> str:
    blocks = [_headline(model)]
    for section in _sections(model, order):
        lines = [section.title, *(f"    {line}" for line in section.equations)]
        for label, fact in section.facts.items():
            if fact:
                lines.append(_wrapped(f"    {label + ':':<12}", fact))
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def as_html(model: Model, order: Sequence[str]) -> str:
    """Each object folds away under its title. All text is escaped."""
    sections = list(_sections(model, order))
    parts = [f"<div><p><b>{html.escape(_headline(model))}</b></p>"]
    cell = 'style="text-align:left;vertical-align:top"'
    for section in sections:
        parts.append("<details open>" if len(sections) <= 6 else "<details>")
        parts.append(f"<summary>{html.escape(section.title)}</summary>")
        if equations := "\n".join(section.equations):
            parts.append(f'<pre style="margin-left:2em">{html.escape(equations)}</pre>')
        parts.append('<table style="margin-left:2em">')
        parts += [
            f"<tr><th {cell}>{html.escape(label)}</th><td {cell}>{html.escape(fact)}</td></tr>"
            for label, fact in section.facts.items()
            if fact
        ]
        parts.append("</table></details>")
    return "\n".join([*parts, "</div>"])


def _wrapped(lead: str, text: str) -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text, WIDTH, initial_indent=lead, subsequent_indent=indent, break_long_words=False
    )


def _headline(model: Model) -> str:
    units = sum(population.size for population in model.populations.values())
    synapses = sum(map(_synapse_count, model.synapses.values()))
    return (
        f"Network of {_count(units, 'unit')} and {_count(synapses, 'synapse')}: "
        f"dt = {model.clock.describe(model.clock.dt)}, {model.method}, seed {model.seed}"
    )


def _sections(model: Model, order: Sequence[str]) -> Iterator[Section]:
    for population in model.populations.values():
        yield _population(model, population)
    signs = model.signs()
    for synapses in model.synapses.values():
        yield _projection(model, synapses, signs)
    yield _schedule(model, order)


def _population(model: Model, population: Population) -> Section:
    title = f"{population.name}: {_count(population.size, 'unit')}"
    if population.dims != ("unit",):
        sizes = zip(population.dims, population.shape, strict=True)
        title += f" ({', '.join(f'{dim}: {size}' for dim, size in sizes)})"
    signs, dale = population.unit_signs(), ""
    if signs is not None:
        kinds = {"excitatory": np.sum(signs > 0), "inhibitory": np.sum(signs < 0)}
        dale = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    facts = {**_variables(model, population), "Dale's law": dale}
    facts |= {"trainable": _trainable(population), "lesioned": _lesions(model, population)}
    limits = population._limits.items()
    facts["bounds"] = ", ".join(f"{n} {_within(b, population.units[n])}" for n, b in limits)
    facts["clamped"] = _clamps(model, population)
    event = population._event
    lines: list[Any] = [*population._functions.values(), *population.declared.values()]
    lines += [event.condition, *event.statements] if event else []
    return Section(title, [line.line for line in lines], facts)


def _projection(model: Model, synapses: Synapses, signs: Signs) -> Section:
    site, weights = synapses.site, synapses.connection.weights
    limits = [f"{synapses.normalize} norm 1"] if synapses.normalize else []
    limits += [_within(synapses.bounds, site.unit)] if synapses.bounds != UNBOUNDED else []
    limits += ["plastic"] if (synapses.tied_to or synapses).is_plastic else []
    effect = delay = ""
    if synapses.target:
        source = "read from the equations" if synapses.given_effect is None else "as given"
        sign, target = signs.effect(synapses), f"{site.post.name}.{synapses.target}"
        effect = (
            f"{sign:+d} through {target}, {source}" if sign else f"no one sign through {target}"
        )
    if synapses.delay is not None:
        magnitude, unit = split_unit(synapses.delay)
        delay = _value(magnitude, unit or ONE)
    facts = {
        "wiring": _wiring(synapses),
        "factors" if isinstance(synapses.connection.wiring, LowRank) else "weights": ", ".join(
            [_value(weights, site.unit), *limits]
        ),
        "effect": effect,
        "delay": delay,
        **_variables(model, synapses),
        "trainable": _trainable(synapses),
        "lesioned": _lesions(model, synapses),
    }
    lines = [function.line for function in synapses._functions.values()]
    lines += [line.line for line in (synapses.summed, *synapses.declared.values()) if line]
    title = f"{synapses.name}: {site.pre!r} -> {site.post!r}, {action(signs, synapses)}"
    return Section(title, [line for line in lines if line != "w : 1"], facts)


def _schedule(model: Model, order: Sequence[str]) -> Section:
    kinds = {
        f"{name}.{variable}": line.kind
        for name, owner in model.objects.items()
        for variable, line in owner.declared.items()
    }
    computed = [key for key in order if key in kinds]
    states = [key for key, kind in kinds.items() if kind is Kind.STATE]
    facts = {"compute": ", then ".join(computed), "advance": ", ".join(states)}
    facts["advance"] += ", all at once" if len(states) > 1 else ""
    after = [f"bound {name}" for name, own in model.populations.items() if own._limits]
    after += [f"test and reset {name}" for name, own in model.populations.items() if own._event]
    facts["then"] = ", ".join(after)
    return Section("Each step", [], facts)


def _variables(model: Model, owner: Population | Synapses) -> dict[str, str]:
    groups: dict[str, list[str]] = {"parameters": [], "initial": []}
    summed = model.summed
    for name, unit in owner.units.items():
        if name == "w" and isinstance(owner, Synapses):
            continue
        values, kind = owner.stored.get(name, 0.0), owner.kind(name)
        computed = kind is Kind.DEFINITION or f"{owner.name}.{name}" in summed
        if not computed or value_range(values) != (0, 0):  # the first value of a prev()
            group = "initial" if computed or kind is Kind.STATE else "parameters"
            groups[group].append(f"{name} = {_value(values, unit)}")
    return {label: ", ".join(entries) for label, entries in groups.items()}


def _wiring(synapses: Synapses) -> str:
    wiring = synapses.connection.wiring
    if isinstance(wiring, Convolution):
        kind = (
            f"convolution by a {' x '.join(map(str, wiring.shape))} kernel, "
            f"stride {wiring.stride}, padding {wiring.padding}"
        )
    elif isinstance(wiring, Dense | Implicit):
        kind = "dense" if isinstance(wiring, Dense) else str(wiring)
    else:
        kind = f"sparse ({100 * wiring.size / (wiring.rows * wiring.columns):.3g}% of pairs)"
    kind += ", within a mask" if synapses.allowed_pairs else ""
    tie = f", the transpose of {synapses.tied_to.name}" if synapses.tied_to else ""
    return f"{_count(_synapse_count(synapses), 'synapse')}, {kind}{tie}"


def _synapse_count(synapses: Synapses) -> int:
    wiring = synapses.connection.wiring
    if isinstance(wiring, Implicit):
        return wiring.synapse_count
    if not isinstance(wiring, Convolution):
        return wiring.size
    windows = [target for _, _, target, _ in wiring.offsets()]
    reached = sum((y.stop - y.start) * (x.stop - x.start) for y, x in windows)
    return reached * wiring.shape[0] * wiring.shape[1]


def _trainable(owner: Population | Synapses) -> str:
    return ", ".join(
        name if bounds == UNBOUNDED else f"{name} {_within(bounds, owner.units[name])}"
        for name, bounds in owner.trainable.items()
    )


def _lesions(model: Model, owner: Population | Synapses) -> str:
    own, found = owner.dims if isinstance(owner, Population) else (), []
    for mask in model.lesions.get(owner.name, ()):
        if varying := [str(dim) for dim in mask.dims if dim not in own]:
            found.append(f"by {' and '.join(varying)}")
        elif isinstance(owner, Population):
            found.append(f"{round(float(mask.mean()) * owner.size):,} of {owner.size:,} units")
        elif mask.item():
            found.append("wholly")
    return "; ".join(found)


def _clamps(model: Model, population: Population) -> str:
    found = []
    for name, unit in population.units.items():
        for mask, value in model.clamps.get(f"{population.name}.{name}", ()):
            varying = [str(d) for d in {**mask.sizes, **value.sizes} if d not in population.dims]
            ever = mask.any([dim for dim in mask.dims if dim not in population.dims])
            count = round(float(ever.mean()) * population.size)
            found.append(
                f"{name} at {_value(value.values, unit)} in {count:,} of {population.size:,} units"
                + (f", by {' and '.join(varying)}" if varying else "")
            )
    return "; ".join(found)


def _within(bounds: Bounds, unit: Unit) -> str:
    return f"within [{bounds[0]:g}, {bounds[1]:g}]{_suffix(unit)}"


def _value(values: Any, unit: Unit) -> str:
    low, high = value_range(values)
    return (f"{low:g}" if low == high else f"{low:.4g} to {high:.4g}") + _suffix(unit)


def _suffix(unit: Unit) -> str:
    return "" if unit == ONE else f" {unit_label(unit)}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
