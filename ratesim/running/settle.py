"""Run each batch element to its own steady state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from ratesim.backends.protocol import Advance, Mode
from ratesim.description.model import Model
from ratesim.description.variables import find_variable
from ratesim.equations.dimensions import rescale
from ratesim.equations.expression import Expression, call
from ratesim.errors import RatesimError
from ratesim.plan.program import SCALAR, Assign, Reduce, Slot
from ratesim.plan.system import System
from ratesim.running.bind import Binding
from ratesim.running.footprint import check_fits, final_bytes
from ratesim.running.free_memory import note_recording
from ratesim.running.look_ahead import machine_at
from ratesim.running.options import Options
from ratesim.running.recording import Labeller, free_name
from ratesim.running.simulation import Simulation, progress_bar
from ratesim.running.trees import as_dataset, as_tree
from ratesim.units import ONE, conversion, magnitude_in, second, split_unit

_TINY = 1e-3  # a variable that stays smaller than this is measured against its own size
_WORTH_LEAVING = 5 << 20  # values, which take as long to compute as shrinking the batch does
_ROUNDINGS = 8  # of its own error, within which a change is no change


@dataclass
class _Watched:
    sources: list[Slot]  # of delayed signals
    changes: dict[Slot, Slot] = field(default_factory=dict)  # each variable's largest change
    sizes: dict[Slot, Slot] = field(default_factory=dict)
    limited: dict[Slot, float] = field(default_factory=dict)  # and the steps in a unit of time

    def __iter__(self) -> Iterator[Slot]:
        return iter([*self.changes.values(), *self.sizes.values(), *self.sources])


@dataclass(frozen=True)
class _Rules:
    """What a criterion adds to the plan. Equal ones share it."""

    keys: tuple[str, ...]
    factors: tuple[float, ...]

    def __call__(self, system: System) -> _Watched:
        def largest(like: Slot, what: str, expression: Expression) -> Slot:
            size = system.add(
                Assign(Slot(f"{like.name} ({what})", like.space), call("abs", expression))
            )
            return system.add(Reduce(Slot(f"{size.name} max", SCALAR), size, "max"))

        named = [system.slots[key] for key in self.keys]
        measures = {x: rescale(x, factor) for x, factor in zip(named, self.factors, strict=True)}
        found = _Watched(sources=[history.source for history in system.histories])
        if not named:
            # Per second, so that neither the size nor the unit of dt matters.
            per_second = conversion(second, system.clock.unit) or 1.0
            # Weights that rest at a limit still have a rate, so their real change is taken.
            limited = {op.target for op in system.after_step}.intersection(system.derivatives)
            found.limited = dict.fromkeys(limited, per_second / system.clock.dt)
            rates = {x: rule.operand for x, rule in system.derivatives.items() if x not in limited}
            measures = {x: rescale(rate, per_second) for x, rate in rates.items()}
            measures |= {last: call("sub", x, last) for last, x in system.memories.items()}
            moving = [*measures, *limited, *found.sources]
            found.sizes = {x: largest(x, "size", x) for x in moving if x.space.size}
        found.changes = {x: largest(x, "residual", e) for x, e in measures.items() if x.space.size}
        return found


class Criterion:
    """How far each batch element is from its steady state."""

    def __init__(self, model: Model, residual: str | Sequence[str] | None, tol: Any) -> None:
        keys = [residual] if isinstance(residual, str) else residual or []
        self._named = [find_variable(model, key) for key in keys]
        self._has_unit = bool(self._named) and split_unit(tol)[1] is not None
        tolerance = magnitude_in(tol, self._named[0].unit if self._has_unit else ONE, "tol")
        if tolerance.ndim or not tolerance > 0:
            raise RatesimError(f"tol must be one positive number, not {tol!r}.")
        self.tol = float(tolerance)
        factors = tuple(
            self.tol / float(magnitude_in(tol, variable.unit, "tol")) if self._has_unit else 1.0
            for variable in self._named
        )
        self.rules = _Rules(tuple(variable.key for variable in self._named), factors)
        self._largest: np.ndarray | None = None  # sizes so far, by variable and active element

    def advance(
        self, simulation: Simulation, take: Advance, count: int, active: np.ndarray
    ) -> np.ndarray:
        """Take some steps, and return the residual after them of each element that is active."""
        engine, binding = simulation.engine, simulation.binding
        watched: _Watched = binding.program.more
        before = {slot: engine.read(slot).copy() for slot in watched.limited}
        take(simulation.now, count, Mode.LAST)
        simulation.now += count
        found = [(x, engine.read(slot)[:, 0]) for x, slot in watched.changes.items()]
        for x, old in before.items():
            change = np.abs(engine.read(x) - old).max(axis=1, initial=0)
            found.append((x, change * watched.limited[x] / count))
        for history in (
            () if self._named else binding.program.system.histories
        ):  # nothing may be on its way
            ring = engine.read(history.ring).reshape(-1, history.depth, history.source.space.size)
            arrived = np.abs(ring[:, 0] - engine.read(history.source)).max(axis=1)
            found.append((history.source, np.maximum(arrived, np.ptp(ring, axis=1).max(axis=1))))
        changes = _stacked([change for _, change in found], len(active))
        sizes, plain = self._largest_sizes(simulation, active), changes.max(axis=0, initial=0)
        if not np.count_nonzero(sizes < _TINY):
            return plain
        own = dict(zip(watched.sizes, sizes, strict=True))
        scales = _stacked([own.get(x, 1) for x, _ in found], len(active))
        scales[~((scales > 0) & (scales < _TINY))] = 1
        residual = (changes / scales).max(axis=0, initial=0)
        # A variable that is only the rounding of larger ones is not tiny, and may never settle.
        floor = 1000 * np.finfo(binding.dtype).eps * sizes.max(axis=0)
        is_waiting = (plain <= self.tol) & (residual > self.tol)
        if (is_waiting & (scales < np.minimum(floor, _TINY))).any():
            rounding = self._rounding(simulation, active)
            errors = _stacked([rounding[x] for x, _ in found], len(active))
            is_rounding = (scales < floor) & (changes <= _ROUNDINGS * errors)
            residual = np.maximum(plain, np.where(is_rounding, 0, changes / scales).max(axis=0))
        return residual

    def _largest_sizes(self, simulation: Simulation, active: np.ndarray) -> np.ndarray:
        binding, read = simulation.binding, simulation.engine.read
        slots = binding.program.more.sizes
        if self._largest is None:
            first = [np.abs(binding.values.get(x, np.zeros((1, 1)))).max(axis=1) for x in slots]
            self._largest = _stacked(first, len(active))
        present = _stacked([read(slot)[:, 0] for slot in slots.values()], len(active))
        return np.fmax(self._largest, present, out=self._largest)

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these of the active elements only."""
        assert self._largest is not None
        self._largest = self._largest[:, rows]

    @np.errstate(all="ignore")
    def _rounding(self, simulation: Simulation, active: np.ndarray) -> dict[Slot, np.ndarray]:
        """The error of each change: its spread in float32 with other last bits, for this dtype."""
        binding, plan = simulation.binding, simulation.binding.plain_plan
        single, rng, results = np.finfo(np.float32), np.random.default_rng(0), []
        state = {slot: simulation.engine.read(slot) for slot in plan.carried}
        for _ in range(6):
            near = {s: v * (1 + single.eps * rng.normal(size=v.shape[1])) for s, v in state.items()}
            machine = machine_at(binding, near, active, simulation.now, single.dtype)
            machine.run((*plan.evaluate, *plan.observe, *plan.close))
            results.append(machine.values)
        ratio = float(np.finfo(binding.dtype).eps / single.eps)
        return {
            x: ratio * np.ptp([values[slot][:, 0] for values in results], axis=0)
            for x, slot in (binding.program.more.sizes | binding.program.more.changes).items()
        }


def _stacked(rows: Sequence[Any], length: int) -> np.ndarray:
    """A row may be one number for all."""
    table = np.empty((len(rows), length))
    for number, row in enumerate(rows):
        table[number] = row
    return table


def settle(
    model: Model,
    options: Options,
    tol: Any,
    max_steps: int,
    residual: str | Sequence[str] | None,
    check_every: int,
) -> xr.DataTree:
    for name, count in (("max_steps", max_steps), ("check_every", check_every)):
        if not isinstance(count, Integral) or count < 1:
            raise RatesimError(f"{name} must be a positive integer, not {count!r}.")
    for key, value in options.inputs.items() if isinstance(options.inputs, Mapping) else ():
        if "time" in getattr(value, "dims", ()):
            raise RatesimError(f"settle needs constant inputs, but '{key}' has a time dimension.")
    criterion, unchecked = (
        Criterion(model, residual, tol),
        replace(options, record=(), strict=False),
    )
    binding = Binding(
        model, max_steps, unchecked, at_end=options.record, more_results=criterion.rules
    )
    for slot in binding.plan.loaded:
        raise RatesimError(
            f"settle needs a network without noise or timed lesions, but it has '{slot.name}'."
        )
    for name in set(binding.batch.coords) & set(model.objects):
        raise RatesimError(f"'{name}' names an object, so in settle it cannot label the batch too.")
    check_fits(binding)
    final, steps, residuals = _iterate(Simulation(binding), criterion, check_every)
    converged = residuals <= criterion.tol
    if options.strict and not converged.all():
        raise RatesimError(_failure(binding, converged, residuals, criterion.tol))
    outcome = {"converged": converged, "steps": steps, "residual": residuals}
    return note_recording(_label(binding, final, outcome), final_bytes(binding))


@np.errstate(invalid="ignore")
def _iterate(
    simulation: Simulation, criterion: Criterion, check_every: int
) -> tuple[dict[Slot, np.ndarray], np.ndarray, np.ndarray]:
    """Each result is that of the element run alone. Finished ones leave once that pays."""
    binding, engine = simulation.binding, simulation.engine
    size, varying = binding.batch.size, binding.plan.varying
    slots = [binding.slot(variable) for variable in binding.program.final]
    final = {
        slot: np.empty((size, slot.space.size), slot.dtype(binding.dtype))
        if slot in varying
        else engine.read(slot).copy()
        for slot in slots
    }
    steps, residuals, active = np.zeros(size, np.int64), np.zeros(size), np.arange(size)
    is_running, wasted = np.ones(size, bool), 0
    take = simulation.prepare(len(binding.steps), {})
    with progress_bar(
        size, "element", binding.options.progress, desc="settling", miniters=0
    ) as bar:
        for first in binding.steps[::check_every]:
            stop = min(first + check_every, binding.steps.stop)
            residual = criterion.advance(simulation, take, stop - first, active)
            goes_on = (residual > criterion.tol) & (residual < np.inf)
            done = is_running & ~goes_on if stop < binding.steps.stop else is_running.copy()
            ended, idle = np.count_nonzero(done), len(active) - np.count_nonzero(is_running)
            if not bar.disable:
                taken, largest = stop - binding.steps.start, residual[is_running].max()
                bar.set_postfix_str(f"step={taken}, residual={largest:.3g}", refresh=False)
                bar.update(ended)
            wasted += int(idle) * check_every * binding.plan.work
            if not ended and wasted < _WORTH_LEAVING:
                continue
            rows = active[done]
            steps[rows], residuals[rows] = stop - binding.steps.start, residual[done]
            for slot in varying.intersection(slots):
                values = engine.read(slot)
                final[slot][rows] = values[done] if len(values) > 1 else values
            for history in binding.plan.histories:  # the result's clock reads 0
                shift = -(stop % history.depth) * history.source.space.size
                final[history.ring][rows] = np.roll(final[history.ring][rows], shift, 1)
            is_running &= ~done
            if not is_running.any():
                break
            if wasted + ended * check_every * binding.plan.work >= _WORTH_LEAVING:
                engine.keep(np.flatnonzero(is_running))
                criterion.keep(is_running)
                take = simulation.prepare(binding.steps.stop - stop, {})
                active, is_running, wasted = active[is_running], is_running[is_running], 0
    # A model's own criterion may overlook a state that has blown up.
    for slot in binding.plan.rates:
        residuals[~np.isfinite(final[slot]).all(axis=1)] = np.nan
    return final, steps, residuals


def _failure(binding: Binding, converged: np.ndarray, residuals: np.ndarray, tol: float) -> str:
    failed = np.flatnonzero(~converged)
    listed = "; ".join(
        f"{binding.batch.describe(element) or 'the network'}: "
        + (f"residual {residuals[element]:.3g}" if np.isfinite(residuals[element]) else "diverged")
        for element in failed[:5]
    )
    return (
        f"{len(failed)} of {len(converged)} elements did not converge to tol = {tol:g} within "
        f"{len(binding.steps)} steps ({listed}{'; ...' if len(failed) > 5 else ''}). "
        "Raise max_steps or tol, or pass strict=False and read `converged`."
    )


def _label(
    binding: Binding, final: Mapping[Slot, np.ndarray], outcome: Mapping[str, np.ndarray]
) -> xr.DataTree:
    labeller, batch = Labeller(binding), binding.batch
    report = {name: xr.Variable(batch.dims, v.reshape(batch.shape)) for name, v in outcome.items()}
    marks = {name: report[name] for name in ("converged", "steps") if name not in batch.dims}
    nodes = labeller.final_datasets(labeller.final_values(final.__getitem__, 0), marks)
    # An input that came from an earlier result still carries that result's marks.
    coords = {
        name: label
        for name, label in batch.coords.items()
        if name in batch.dims or name not in marks
    }
    summary = {free_name(name, [*nodes, *coords]): value for name, value in report.items()}
    return as_tree(as_dataset(summary, coords, labeller.attrs() | labeller.clock_attrs(0)), nodes)
