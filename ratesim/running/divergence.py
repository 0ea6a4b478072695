"""Say where and when a run's state first stopped being finite."""

import numpy as np

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.numpy_arrays import NumpyArrays
from ratesim.backends.protocol import Feed, Values
from ratesim.errors import DivergenceError
from ratesim.plan.program import Plan, Slot
from ratesim.running.bind import Binding


def watched(plan: Plan) -> list[Slot]:
    """What the dynamics depend on. A read-out may be NaN without harm, so it is not watched."""
    return [*plan.rates, *(slot for slot in plan.memories if slot not in plan.window_sums)]


def first_non_finite(values: Values) -> tuple[Slot, int] | None:
    """A slot that holds NaN or infinity, and the first batch element in which it does."""
    for slot, array in values.items():
        if not np.isfinite(array).all():
            return slot, int(np.argmin(np.isfinite(array).all(axis=1)))
    return None


def divergence_error(
    binding: Binding, before: Values | None, after: Values, step: int
) -> DivergenceError:
    """`before` is the state at `step` if it was kept, and `after` the state one step later."""
    found = first_non_finite(after)
    assert found is not None
    slot, element = found
    values = after[slot][element]
    unit = int(np.argmin(np.isfinite(values)))
    clock, source = binding.model.clock, binding.plan.memories.get(slot, slot)
    was_so = before is not None and not np.isfinite(before[slot]).all()
    time = clock.time(step + (slot in binding.plan.rates and not was_so))
    places = [
        f"{'synapse' if slot.space.wiring else 'unit'} {unit}",
        binding.batch.describe(element),
    ]
    cause = None if before is None else _first_cause(binding, before, step, element)
    started = f" It began in '{cause.name}'." if cause and cause != source else ""
    return DivergenceError(
        f"'{source.name}' became {'NaN' if np.isnan(values[unit]) else 'infinite'} at t = "
        f"{clock.describe(time)} ({', '.join(filter(None, places))}).{started} The network may be "
        "unstable, or dt too large. The error's .recording holds the run until then, and "
        "strict=False lets a run go on."
    )


def _first_cause(binding: Binding, state: Values, step: int, element: int) -> Slot | None:
    """Redo the fatal step for one element, and find the first named variable that is not finite."""
    arrays, plan = NumpyArrays(binding.dtype), binding.plan
    machine = Interpreter(plan, {}, arrays)
    machine.bind({s: v[element % len(v)][None] for s, v in {**binding.values, **state}.items()})
    feeds = {
        slot: Feed(feed.data, None if feed.rows is None else feed.rows[[element]], feed.samples)
        for slot, feed in binding.feeds(range(step, step + 1)).items()
    }
    machine.step = step
    machine.feed(feeds, step)
    operations = (*plan.setup, *plan.evaluate)
    with arrays.simulating():
        machine.run(operations)
    given = [s for op in (*operations, *plan.derive) for s in op.reads() if s in binding.values]
    holds_nan = [s for s in given if s not in plan.varying and np.isnan(machine.values[s]).any()]
    computed = [
        op.target for op in plan.evaluate if not np.isfinite(machine.values[op.target]).all()
    ]
    return next((slot for slot in (*holds_nan, *computed) if "(" not in slot.name), None)
