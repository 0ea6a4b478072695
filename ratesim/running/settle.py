"""Run each batch element to its own steady state."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from ratesim.backends import start_engine
from ratesim.backends.protocol import Chunk, Engine
from ratesim.description.model import Model
from ratesim.equations.dimensions import rescale
from ratesim.equations.expression import Expression, call
from ratesim.errors import RatesimError
from ratesim.plan.program import SCALAR, Assign, Reduce, Slot
from ratesim.plan.system import System
from ratesim.running.free_memory import note_recording
from ratesim.running.in_memory import check_fits, final_bytes
from ratesim.running.job import Job
from ratesim.running.recording import Labeller, free_name
from ratesim.running.simulation import progress_bar
from ratesim.running.variables import find_variable
from ratesim.units import ONE, conversion, magnitude_in, second, split_unit


class Criterion:
    """How far each batch element is from its steady state."""

    def __init__(self, model: Model, residual: str | Sequence[str] | None, tol: Any) -> None:
        keys = [residual] if isinstance(residual, str) else residual or []
        self._named = [find_variable(model, key) for key in keys]
        self._largest: list[Slot] = []
        self._limited: dict[Slot, float] = {}  # and the steps in a unit of time
        unit = self._named[0].unit if self._named and split_unit(tol)[1] is not None else ONE
        tolerance = magnitude_in(tol, unit, "tol")
        if tolerance.ndim or not tolerance > 0:
            raise RatesimError(f"tol must be one positive number, not {tol!r}.")
        self.tol = float(tolerance)

    def add_rules(self, system: System) -> list[Slot]:
        measures: list[tuple[Slot, Expression]] = []
        if self._named:
            measures = [(system.slots[v.key], system.slots[v.key]) for v in self._named]
        else:
            # Per second, so that neither the size nor the unit of dt matters.
            per_second = conversion(second, system.clock.unit) or 1.0
            # Weights that rest at a limit still have a rate, so their real change is taken.
            limited = {op.target for op in system.after_step}.intersection(system.derivatives)
            self._limited = dict.fromkeys(limited, per_second / system.clock.dt)
            rates = [
                (x, rule.operand) for x, rule in system.derivatives.items() if x not in limited
            ]
            measures += [(x, rescale(rate, per_second)) for x, rate in rates]
            measures += [(x, call("sub", x, last)) for last, x in system.memories.items()]
        for position, (like, expression) in enumerate(measures):
            name = f"{like.name} (residual {position})"
            size = system.add(Assign(Slot(name, like.space), call("abs", expression)))
            if like.space.size:
                self._largest.append(system.add(Reduce(Slot(f"{name} max", SCALAR), size, "max")))
        return [*self._largest, *(history.source for history in system.histories)]

    def advance(self, job: Job, engine: Engine, steps: range, batch: int) -> np.ndarray:
        """Take some steps, and return each element's residual after them."""
        before = {slot: engine.read(slot).copy() for slot in self._limited}
        engine.advance(Chunk(steps.start, len(steps), {}, 1, {}, is_last=True))
        residual = np.zeros(batch)
        for slot, old in before.items():
            change = np.abs(engine.read(slot) - old).max(axis=1, initial=0)
            residual = np.maximum(residual, change * self._limited[slot] / len(steps))
        for slot in self._largest:
            residual = np.maximum(residual, engine.read(slot)[:, 0])
        for history in () if self._named else job.system.histories:  # nothing may be on its way
            ring = engine.read(history.ring).reshape(-1, history.depth, history.source.space.size)
            residual = np.maximum(residual, np.ptp(ring, axis=1).max(axis=1))
            arrived = np.abs(ring[:, 0] - engine.read(history.source)).max(axis=1)
            residual = np.maximum(residual, arrived)
        return residual


def settle(
    model: Model,
    *,
    inputs: Mapping[str, Any] | None,
    tol: Any,
    max_steps: int,
    residual: str | Sequence[str] | None,
    strict: bool,
    check_every: int,
    record: Any,
    start: Any,
    plastic: bool,
    backend: str,
    device: Any,
    dtype: np.dtype,
    progress: bool,
) -> xr.DataTree:
    for name, count in (("max_steps", max_steps), ("check_every", check_every)):
        if not isinstance(count, Integral) or count < 1:
            raise RatesimError(f"{name} must be a positive integer, not {count!r}.")
    for key, value in inputs.items() if isinstance(inputs, Mapping) else ():
        if "time" in getattr(value, "dims", ()):
            raise RatesimError(f"settle needs constant inputs, but '{key}' has a time dimension.")
    criterion = Criterion(model, residual, tol)
    job = Job(
        model, max_steps, dtype, inputs=inputs, plastic=plastic, start=start,
        extra_results=criterion.add_rules, record_at_end=record,
    )  # fmt: skip
    for slot in job.plan.loaded:
        raise RatesimError(
            f"settle needs a network without noise or timed lesions, but it has '{slot.name}'."
        )
    for name in set(job.batch.coords) & set(model.objects):
        raise RatesimError(f"'{name}' names an object, so in settle it cannot label the batch too.")
    check_fits(job)
    engine = start_engine(backend, job.plan, job.values, job.batch.size, dtype, device)
    final, steps, residuals = _iterate(job, engine, criterion, check_every, progress)
    converged = residuals <= criterion.tol
    if strict and not converged.all():
        raise RatesimError(_failure(job, converged, residuals, criterion.tol))
    outcome = {"converged": converged, "steps": steps, "residual": residuals}
    return note_recording(_label(job, backend, final, outcome), final_bytes(job))


def _iterate(
    job: Job, engine: Engine, criterion: Criterion, check_every: int, progress: bool
) -> tuple[dict[Slot, np.ndarray], np.ndarray, np.ndarray]:
    """Finished elements leave the batch, so each result is that of the element run alone."""
    size, varying = job.batch.size, job.plan.varying
    slots = [job.slot(variable) for variable in job.final]
    final = {
        slot: np.empty((size, slot.space.size), slot.dtype(job.dtype))
        if slot in varying
        else engine.read(slot).copy()
        for slot in slots
    }
    steps, residuals, active = np.zeros(size, np.int64), np.zeros(size), np.arange(size)
    with progress_bar(size, "element", progress, desc="settling", miniters=0) as bar:
        for first in job.steps[::check_every]:
            stop = min(first + check_every, job.steps.stop)
            with np.errstate(invalid="ignore"):
                residual = criterion.advance(job, engine, range(first, stop), len(active))
            done = (residual <= criterion.tol) | ~np.isfinite(residual) | (stop == job.steps.stop)
            bar.set_postfix(step=stop - job.steps.start, residual=residual.max(), refresh=False)
            bar.update(int(done.sum()))
            if not done.any():
                continue
            steps[active[done]], residuals[active[done]] = stop - job.steps.start, residual[done]
            for slot in varying.intersection(slots):
                values = engine.read(slot)
                final[slot][active[done]] = values[done] if len(values) > 1 else values
            for history in job.plan.histories:  # the result's clock reads 0
                shift = -(stop % history.depth) * history.source.space.size
                final[history.ring][active[done]] = np.roll(
                    final[history.ring][active[done]], shift, 1
                )
            active = active[~done]
            if not len(active):
                break
            engine.keep(np.flatnonzero(~done))
    for slot in job.plan.rates:  # a model's own criterion may overlook a state that has blown up
        residuals[~np.isfinite(final[slot]).all(axis=1)] = np.nan
    return final, steps, residuals


def _failure(job: Job, converged: np.ndarray, residuals: np.ndarray, tol: float) -> str:
    failed = np.flatnonzero(~converged)
    listed = "; ".join(
        f"{job.batch.describe(element) or 'the network'}: "
        + (f"residual {residuals[element]:.3g}" if np.isfinite(residuals[element]) else "diverged")
        for element in failed[:5]
    )
    return (
        f"{len(failed)} of {len(converged)} elements did not converge to tol = {tol:g} within "
        f"{len(job.steps)} steps ({listed}{'; ...' if len(failed) > 5 else ''}). Raise max_steps "
        "or tol, or pass strict=False and read `converged`."
    )


def _label(
    job: Job, backend: str, final: Mapping[Slot, np.ndarray], outcome: Mapping[str, np.ndarray]
) -> xr.DataTree:
    labeller, batch = Labeller(job, backend), job.batch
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
    root = xr.Dataset(summary, coords, labeller.attrs() | labeller.clock_attrs(0))
    return xr.DataTree.from_dict({"/": root, **nodes})
