"""Everything about one run that is settled before its first step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.numpy_arrays import NumpyArrays
from ratesim.backends.protocol import Feed
from ratesim.description.lesions import lesion_layout
from ratesim.description.model import Model, check_seed
from ratesim.description.signs import Signs
from ratesim.description.synapses import Synapses, check_weights_are_read
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError
from ratesim.plan.build import build_plan
from ratesim.plan.lowering import is_settable, lower, unsettable
from ratesim.plan.program import Load, Slot
from ratesim.plan.system import System, Variant, lesion_name
from ratesim.running.batch import Batch
from ratesim.running.inputs import Signal, read_signal
from ratesim.running.noise import noise_feed
from ratesim.running.start import Start, declared_states
from ratesim.running.variables import (
    Variable,
    carried_variables,
    final_variables,
    find_variable,
    recorded_variables,
)


def unit_dims(model: Model) -> set[str]:
    return {name for population in model.populations.values() for name in population.coords}


def check_can_vary(model: Model, variable: Variable) -> None:
    owner = model[variable.owner]
    if owner.kind(variable.name) is Kind.STATE:
        raise RatesimError(
            f"'{variable.key}' is a state, so an input sets its initial value and has no time. To "
            "drive it, add a parameter to its equation."
        )
    if owner.has_flag(variable.name, "constant"):
        raise RatesimError(f"'{variable.key}' is flagged (constant), so it cannot vary in time.")
    if variable.attrs.get("kind") in ("definition", "summed"):
        source = "its synapses" if variable.attrs["kind"] == "summed" else "its definition"
        raise RatesimError(
            f"'{variable.key}' is set by {source} at every step, so an input would be lost. "
            "Declare another parameter for the input, and add it in the equations."
        )


def check_can_be_given(model: Model, variable: Variable) -> None:
    owner = model[variable.owner]
    if isinstance(owner, Synapses) and variable.name == "w" and owner.normalize:
        raise RatesimError(f"'{owner.name}' is normalised. Set its w in place of an input.")
    if variable.name == "w":
        check_weights_are_read(model.synapses.values(), given=variable.owner)


def signs_under(model: Model, signals: Mapping[str, Signal], first_step: int = 0) -> Signs:
    late = [n for n, s in signals.items() if s.starts is not None and s.starts[0] > first_step]
    return model.signs({name: signal.data for name, signal in signals.items()}, late)


def signs_for_inputs(model: Model, inputs: Mapping[str, Any]) -> Signs:
    batch, signals = Batch(unit_dims(model)), {}
    for key, value in inputs.items():
        variable = find_variable(model, key)
        is_unlabelled = "time" in getattr(value, "dims", ()) and "time" not in value.coords
        steps = range(value.sizes["time"] if is_unlabelled else 2**60)
        what = f"The input '{variable.key}'"
        signals[variable.key] = read_signal(value, variable, batch, model.clock, steps, what)
    return signs_under(model, signals)


def lesion_signals(model: Model, batch: Batch, steps: range) -> dict[str, Signal]:
    signals = {}
    for name, masks in model.lesions.items():
        variable, what = (
            Variable(name, "lesion", lesion_layout(model[name])),
            f"The lesion of '{name}'",
        )
        for position, mask in enumerate(masks):
            signal = read_signal(mask, variable, batch, model.clock, steps, what)
            signals[lesion_name(name, position)] = signal
    return signals


class Job:
    """A model with its inputs: the batch, the plan, the first values and the feeds."""

    def __init__(
        self,
        model: Model,
        count: int,
        dtype: np.dtype,
        *,
        inputs: Mapping[str, Any] | None,
        record: Any = (),
        trials: int | Sequence[int] | None = None,
        seed: int | None = None,
        plastic: bool = True,
        start: Any = None,
        record_at_end: Any = (),
        extra_results: Callable[[System], Sequence[Slot]] = lambda system: (),
    ) -> None:
        self.model, self.dtype, self.plastic = model, dtype, plastic
        origin = None if start is None else Start.read(start)
        if origin:
            origin.check_clock(model)
        first = origin.step if origin else 0
        self.steps = range(first, first + count)
        self.seed = check_seed((origin.seed if origin else model.seed) if seed is None else seed)
        self.batch = Batch(unit_dims(model))

        signals = (
            {v.key: origin.signal(v, self.batch) for v in declared_states(model)} if origin else {}
        )
        given = self._read_inputs(inputs)
        # The recording's state wins over initial values, so the same inputs serve both halves.
        signals = given | signals | lesion_signals(model, self.batch, self.steps)
        timed = {name for name, signal in signals.items() if signal.starts is not None}
        batched = {name for name, signal in signals.items() if signal.dims}
        self.signs = signs = signs_under(model, signals, first)
        self.recorded = recorded = recorded_variables(model, record, signs, given)
        self.system = system = lower(model, Variant(timed, batched, plastic), signs)
        for name in given:
            if not is_settable(system, system.slots[name]):
                raise unsettable(system, system.slots[name])

        hidden = carried_variables(model, system)
        if origin:
            signals |= {variable.key: origin.signal(variable, self.batch) for variable in hidden}
        if trials is not None:
            self.batch.add_trials(trials)
        self.signals, self.given = signals, list(given)
        final = [*final_variables(model), *recorded_variables(model, record_at_end, signs), *hidden]
        self.final = list({variable.key: variable for variable in final}.values())
        self._check_batch_names()
        results = [*(self.slot(variable) for variable in self.final), *extra_results(system)]
        self.plan = build_plan(system, model.method, [self.slot(v) for v in recorded], results)

        self.values = dict(system.values)
        self._timed: dict[Slot, tuple[Signal, np.ndarray | None]] = {}
        for name, signal in signals.items():
            slot = system.slots[name]
            if signal.starts is None:
                self.values[slot] = signal.fixed(self.batch)
            else:
                rows = self.batch.rows(signal.dims) if signal.dims else None
                self._timed[slot] = signal.preceded_by(self.values[slot], first), rows
        self._trials = self.batch.trial_numbers()
        if origin:
            self._align_rings(self.values, first)
        else:
            self._prime()

    def slot(self, variable: Variable) -> Slot:
        return self.system.slots[variable.key]

    def carried_values(self, checkpoint: Start) -> dict[Slot, np.ndarray]:
        """The state in a checkpoint of this same job."""
        values = {
            self.slot(variable): checkpoint.signal(variable, self.batch).fixed(self.batch)
            for variable in self.final
            if self.slot(variable) in self.plan.carried
        }
        self._align_rings(values, checkpoint.step)
        return values

    def feeds(self, steps: range, slots: Sequence[Slot] | None = None) -> dict[Slot, Feed]:
        feeds = {}
        for slot in self.plan.loaded if slots is None else slots:
            if slot in self._timed:
                signal, rows = self._timed[slot]
                feeds[slot] = signal.feed(steps, rows, self.dtype)
            else:
                noise = self.system.noises[slot]
                feeds[slot] = noise_feed(noise, self.seed, self._trials, steps, self.dtype)
        return feeds

    def fed_bytes_per_step(self) -> int:
        total, trials = 0, self.batch.sizes.get("trial", 1)
        for slot in self.plan.loaded:
            shape = self._timed[slot][0].data.shape if slot in self._timed else None
            total += 24 + (shape[0] * shape[2] if shape else trials * slot.space.size)
        return total * self.dtype.itemsize

    def _read_inputs(self, inputs: Mapping[str, Any] | None) -> dict[str, Signal]:
        if inputs is not None and not isinstance(inputs, Mapping):
            raise RatesimError("inputs must be a dict, as in inputs={'E.drive': 1.0}.")
        signals = {}
        for key, value in (inputs or {}).items():
            self.model.find(key)  # E/I parts can be recorded, but not set
            variable = find_variable(self.model, key)
            what = f"The input '{variable.key}'"
            signal = read_signal(value, variable, self.batch, self.model.clock, self.steps, what)
            if signal.starts is not None:
                check_can_vary(self.model, variable)
            check_can_be_given(self.model, variable)
            signals[variable.key] = signal
        return signals

    def _check_batch_names(self) -> None:
        for variable in (*self.final, *self.recorded):
            own = ("synapse", *variable.layout.dims) if variable.is_listed else variable.layout.dims
            for dim in set(own) & set(self.batch.coords):
                raise RatesimError(
                    f"'{dim}' is a dimension of '{variable.key}', so it cannot also be a batch "
                    "dimension or label. Rename it in the inputs."
                )

    def _align_rings(self, values: dict[Slot, np.ndarray], step: int) -> None:
        """A recording holds a history oldest first, and a ring by step number."""
        for history in self.plan.histories:
            shift = step % history.depth * history.source.space.size
            values[history.ring] = np.roll(values[history.ring], shift, axis=1)

    def _prime(self) -> None:
        arrays, prime = NumpyArrays(self.dtype), self.plan.prime
        read = {slot for operation in prime for slot in operation.reads() if slot in self.values}
        machine = Interpreter(self.plan, {s: arrays.convert(self.values[s]) for s in read}, arrays)
        loads = [operation.target for operation in prime if isinstance(operation, Load)]
        machine.feed(self.feeds(range(1), loads), 0)
        with arrays.simulating():
            machine.run(prime)
        self.values |= {s: machine.values[s] for s in self.plan.carried if s not in self.plan.rates}
