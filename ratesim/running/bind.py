"""The one place where a user's values, labels, units, stimuli and lesions meet a plan's slots."""

import copy
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.numpy_arrays import NumpyArrays
from ratesim.backends.protocol import Feed, Values
from ratesim.description.model import Model, check_seed
from ratesim.description.variables import Variable, check_can_be_given, find_input
from ratesim.errors import RatesimError, suggest
from ratesim.plan.passes.window_sums import OPENS
from ratesim.plan.program import Load, Plan, Slot
from ratesim.plan.system import Variant
from ratesim.running.batch import Batch
from ratesim.running.delays import given_lags, groups, longest
from ratesim.running.inputs import ENDLESS, Signal, read_signal
from ratesim.running.interventions import intervention_signals
from ratesim.running.noise import NoiseSource, label_numbers
from ratesim.running.options import Options
from ratesim.running.programs import Program, Rules, program_for, stored_values
from ratesim.running.selection import declared_states
from ratesim.running.start import Start, stimulus_marks
from ratesim.units import Table


class Binding:
    """A model with all that a call gives it: the batch, the signs, the plan and its values.

    `count` is the number of steps. With None, they last as long as the inputs allow.
    `batch` may already have some dimensions. `changing` names values that the caller will replace.
    """

    def __init__(
        self,
        model: Model,
        count: int | None,
        options: Options,
        *,
        at_end: Any = (),
        more_results: Rules | None = None,
        batch: Batch | None = None,
        changing: Collection[str] = (),
        delays: bool = True,
    ) -> None:
        self.model, self.options, self.dtype = model, options, options.dtype
        self.kernels: Callable[[], str | None] = lambda: None  # which an engine has come to use
        self.known_stimuli: Callable[[], str] | None = None  # if they are marked elsewhere
        self.at_end, self._more_results = at_end, more_results
        self._changing, self._delays = tuple(changing), delays
        if not isinstance(options.inputs, Mapping | None):
            raise RatesimError("inputs must be a dict, as in inputs={'E.drive': 1.0}.")
        self.inputs = inputs = labelled_inputs(model, options.inputs or {})
        self.origin = origin = None if options.start is None else Start.read(options.start, model)
        first = origin.step if origin else 0
        self.steps = range(first, first + (count or _steps_allowed(model, inputs)))
        every = options.every
        self.every = 1 if every is None else model.clock.count(every, "The interval every=")
        if options.average:
            self._check_windows(count)
        self.batch = batch = batch or Batch(model.unit_dims)

        states = {v.key: origin.state(v, batch) for v in declared_states(model)} if origin else {}
        self.given = dict(self.read(key, value) for key, value in inputs.items())
        is_part = options.noise_keys is not None  # of a batch that was checked whole
        if origin and not (model.follows_format1 or is_part):
            origin.check_stimuli(self.given, batch)
        winners = states if model.follows_format1 else {}
        self.signals = (
            states | self.given | winners | intervention_signals(model, batch, self.steps)
        )
        is_delay = (find_input(model, key).attrs["kind"] == "delay" for key in self.given)
        delayed = dict(compress(self.given.items(), is_delay))
        self.lags = given_lags(model, delayed, options.depths or {})
        self._plan_for_signals()
        if origin:
            for variable in self.program.hidden:
                # Frozen weights leave no prev(w).
                weights = states.get(f"{variable.owner}.w") if variable.name == "prev(w)" else None
                is_frozen = weights and not origin.has(variable)
                self.signals[variable.key] = (
                    weights if weights and is_frozen else origin.signal(variable, batch)
                )
        if options.trials is not None:
            batch.add_trials(options.trials)
        self._check_batch_names()
        self._fit_precision()
        seed = (
            (origin.seed if origin else model.noise_seed) if options.seed is None else options.seed
        )
        self.seed, shared = check_seed(seed), options.shared_noise
        self.shared_noise: Any = origin and origin.attr("shared_noise")
        if shared is not None:
            self.shared_noise = [shared] if isinstance(shared, str) else list(shared)
        self.noise_dims = self._noise_dims(inputs)

    @cached_property
    def noise(self) -> NoiseSource:
        """An element's trial and labels choose its noise, so that it is the same in any batch."""
        numbers = self.batch.trial_numbers().astype(np.uint64) * ("trial" in self.noise_dims)
        for dim, keys in self.noise_keys().items():
            numbers = numbers + (keys[self.batch.rows([dim])] if dim in self.batch.dims else keys)
        return NoiseSource(self.seed, numbers)

    def noise_keys(self) -> Mapping[str, np.ndarray]:
        if self.options.noise_keys is not None:
            return self.options.noise_keys
        labels = (self.origin.selected() if self.origin else {}) | self.batch.coords
        dims = (dim for dim in self.noise_dims if dim != "trial" and dim in labels)
        return {dim: label_numbers(dim, np.atleast_1d(labels[dim].values)) for dim in dims}

    def stimuli(self) -> str:
        return self.known_stimuli() if self.known_stimuli else self.marked_stimuli()

    def marked_stimuli(self) -> str:
        """How a later run knows the timed inputs again. It reads all of their values."""
        batch = self.batch
        return json.dumps(
            {
                key: (s.dims, " ".join(stimulus_marks(s, s.dims, batch.coords, batch)))
                for key, s in self.given.items()
                if s.starts is not None
            }
        )

    def read(self, key: str, value: Any, batch: Batch | None = None) -> tuple[str, Signal]:
        """A value for "object.name", checked and in plain numbers."""
        variable = find_input(self.model, key)
        what, clock = f"The input '{variable.key}'", self.model.clock
        signal = read_signal(value, variable, batch or self.batch, clock, self.steps, what)
        check_can_be_given(self.model, variable, is_timed=signal.starts is not None)
        return variable.key, signal

    def changed(self, given: Mapping[str, Signal], at_end: Sequence[str] = ()) -> Self:
        """The same run with more inputs, or with more in its final state."""
        twin = copy.copy(self)
        twin.given, twin.signals = {**self.given, **given}, {**self.signals, **given}
        twin.at_end = [*self.at_end, *at_end]
        for cached in ("values", "_fixed", "_timed"):
            twin.__dict__.pop(cached, None)
        twin._plan_for_signals()
        twin._fit_precision()
        return twin

    def by_delay(self, values: Values) -> list[tuple[Plan, Values, np.ndarray]]:
        """Where delays differ over the batch: each plan, its values, and the elements it runs."""
        found = groups(self.lags, self.signals, self.batch)
        parts: list[tuple[Plan, Values, np.ndarray]] = []
        for lags, elements in found.items() if len(found) > 1 else ():
            program = self._program_for(replace(self._variant, lags=lags))
            slots, own = program.system.slots, program.system.values
            given = {s: v for s, v in values.items() if not s.name.endswith(".(undelayed)")}
            given = own | {slots.get(s.name, s): v for s, v in given.items()}
            if self.dtype == np.float32:
                program = program.in_float32({s.name: v for s, v in (own | self._fixed).items()})
            parts.append((program.plan, given, elements))
        return parts

    def slot(self, variable: Variable) -> Slot:
        return self.program.slot(variable)

    @cached_property
    def values(self) -> dict[Slot, np.ndarray]:
        """Every value that does not come step by step, at the start of the run."""
        values = dict(self._fixed)
        if self.origin is None:
            return values | self.primed(values)
        kept = set(self.program.twins)
        if clamped := [state for state, *_ in self.program.system.clamped]:
            primed = self.primed(values)
            values |= {state: primed[state] for state in clamped}
        for memory, source in self.plan.memories.items():
            is_set = source.name in self.given and self.signals[source.name].starts is None
            if is_set and source not in self.plan.rates and not self.model.follows_format1:
                values[memory] = values[source]
                kept.discard(memory)
        kept = {slot for slot in kept if slot.name not in self.given}
        return self._continued(values, self.origin, kept)

    def primed(self, values: Values) -> dict[Slot, np.ndarray]:
        """The memories and histories that follow from the initial values."""
        arrays, plan, values = NumpyArrays(self.dtype), self.plan, self.plan.with_twins(values)
        if not plan.prime:
            return {}
        machine = Interpreter(plan, {}, arrays)
        machine.bind({s: values[s] for op in plan.prime for s in op.reads() if s in values})
        loads = [operation.target for operation in plan.prime if isinstance(operation, Load)]
        machine.step = self.steps.start
        machine.feed(self.feeds(self.steps[:1], loads), machine.step)
        with arrays.simulating():
            machine.run(plan.prime)
        return {
            op.target: machine.values[op.target] for op in plan.prime if op.target in plan.carried
        }

    def carried_values(self, checkpoint: Start) -> dict[Slot, np.ndarray]:
        """The state in a checkpoint of this same run."""
        values = {
            slot: checkpoint.signal(variable, self.batch).fixed(self.batch)
            for variable in self.program.final
            if (slot := self.slot(variable)) in self.plan.carried and not slot.wide
        }
        return self._continued(values, checkpoint, self.program.twins)

    def feeds(self, steps: range, slots: Sequence[Slot] | None = None) -> dict[Slot, Feed]:
        feeds = {}
        for slot in self.plan.loaded if slots is None else slots:
            if slot == OPENS:
                opens = np.arange(steps.start, steps.stop) % self.every == 0
                feeds[slot] = Feed(
                    opens.astype(self.dtype)[None, :, None], None, np.arange(len(steps))
                )
            elif slot in self._timed:
                signal, rows = self._timed[slot]
                feeds[slot] = signal.feed(steps, rows, self.dtype)
            else:
                feeds[slot] = self.noise.feed(self.program.system.noises[slot], steps, self.dtype)
        return feeds

    def keys_for_noise(self) -> dict[Slot, np.ndarray]:
        """None where a feed is the better way, as when many elements share their draws on a CPU."""
        if not self.plan.noises or self.noise.is_halved:
            return {}
        if self.options.backend == "numba" and 2 * self.noise.count < self.batch.size:
            return {}
        return {noise.slot: self.noise.keys(noise) for noise in self.plan.noises}

    def fed_bytes_per_step(self) -> int:
        total, trials = 0, self.noise.count if self.plan.noises else 1
        if self.options.backend == "torch" and trials > 1:  # a device draws for each element
            trials = self.batch.size
        for slot in self.plan.loaded:
            shape = self._timed[slot][0].data.shape if slot in self._timed else None
            fed = shape[0] * shape[2] * (shape[1] > 1) if shape else None
            total += 24 + (trials * slot.space.size if fed is None else fed)
        return total * self.dtype.itemsize

    @cached_property
    def _fixed(self) -> dict[Slot, np.ndarray]:
        slots, fixed = (
            self.program.system.slots,
            (n for n, s in self.signals.items() if s.starts is None),
        )
        return self._stored | {slots[name]: self.signals[name].fixed(self.batch) for name in fixed}

    @cached_property
    def _timed(self) -> dict[Slot, tuple[Signal, np.ndarray | None]]:
        timed, slots = {}, self.program.system.slots
        for name, signal in self.signals.items():
            if signal.starts is not None:
                whole = signal.preceded_by(self._stored[slots[name]], self.steps.start)
                timed[slots[name]] = whole, self.batch.rows(signal.dims) if signal.dims else None
        return timed

    def _plan_for_signals(self) -> None:
        model, signals, first = self.model, self.signals, self.steps.start
        timed = {name: s.starts[0] for name, s in signals.items() if s.starts is not None}
        late = [name for name, start in timed.items() if start > first]
        self.signs = model.signs({name: signal.data for name, signal in signals.items()}, late)
        batched = frozenset([*self._changing, *(name for name, s in signals.items() if s.dims)])
        self._variant = Variant(
            frozenset(timed), batched, bool(self.options.plastic), self._delays,
            longest(self.lags), bool(self.options.average),
        )  # fmt: skip
        self.program = self._program_for(self._variant)
        self.plan = self.plain_plan = self.program.plan
        self._stored = stored_values(model, self.program)
        self.signs.check_weights()  # at every call, as arrays can be changed in place

    def _program_for(self, variant: Variant) -> Program:
        given, record = [*self.given, *self._changing], self.options.record
        return program_for(
            self.model, self.signs, variant, given, record, self.at_end, self._more_results
        )

    def _check_windows(self, count: int | None) -> None:
        clock, first = self.model.clock, self.steps.start
        if self.options.every is None:
            raise RatesimError("average=True records the mean of each window, so it needs every=.")
        for what, steps in (("The duration", count or 0), ("The time of start=", first)):
            if steps % self.every:
                raise RatesimError(
                    f"{what}, {clock.describe(clock.time(steps))}, is not a whole number of windows"
                    f" of {clock.describe(clock.time(self.every))}, which average=True needs."
                )

    def _fit_precision(self) -> None:
        if self.dtype == np.float32:
            self.program = self.program.in_float32({s.name: v for s, v in self._fixed.items()})
            self.plan = self.program.plan

    def _noise_dims(self, inputs: Mapping[str, Any]) -> list[str]:
        """Those along which the noise differs: trials, and other patterns or courses of input."""
        batch, origin = self.batch, self.origin
        earlier = origin.attr("noise_dims") if origin and not self.model.follows_format1 else None
        if self.options.shared_noise is not None:
            for dim in set(self.shared_noise) - set(batch.dims):
                raise RatesimError(f"shared_noise names '{dim}'. {suggest(str(dim), batch.dims)}")
            return sorted({"trial", *batch.dims, *(earlier or ())} - set(self.shared_noise))
        found = {"trial", *(earlier or ())}
        for value, (key, signal) in zip(inputs.values(), self.given.items(), strict=False):
            if signal.dims and not self.model.follows_format1:
                variable = find_input(self.model, key)
                is_pattern = set(getattr(value, "dims", ())) & {"time", *variable.layout.dims}
                found |= set(signal.dims) if is_pattern and not variable.wiring else set()
        if origin and earlier is None:  # the first release shared them, and it goes on as begun
            found -= origin.batch_dims() - {"trial"}
        # What an earlier run named holds for its own dimensions, and says nothing of new ones.
        return sorted(found - set(self.shared_noise or ()))

    def _check_batch_names(self) -> None:
        labels = set(self.batch.coords)
        for variable in (*self.program.final, *self.program.recorded) if labels else ():
            own = ("synapse", *variable.layout.dims) if variable.is_listed else variable.layout.dims
            for dim in labels.intersection(own):
                raise RatesimError(
                    f"'{dim}' is a dimension of '{variable.key}', so it cannot also be a batch "
                    "dimension or label. Rename it in the inputs."
                )

    def _continued(
        self, values: dict[Slot, Any], start: Start, wide: Collection[Slot]
    ) -> dict[Slot, Any]:
        """With the further digits of wide states that were not edited, and with aligned rings."""
        for slot in self.program.twins:
            digits, terms = values[slot], self.program.twins[slot]
            if slot in wide and all(map(start.has, terms)):
                parts = [start.signal(term, self.batch).fixed(self.batch) for term in terms]
                whole = np.array(parts, np.float64).sum(axis=0)
                digits = np.where(whole.astype(np.float32) == digits, whole, digits)
            values[slot.twin] = digits
        # A recording holds a history oldest first, and a ring by step number.
        for history in self.plan.histories:
            shift = start.step % history.depth * history.source.space.size
            values[history.ring] = np.roll(values[history.ring], shift, axis=1)
        return values


def labelled_inputs(model: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """With pandas tables as DataArrays, whose dimensions the rest of a run asks for."""
    return {
        key: find_input(model, key).layout.labelled(value, f"The input '{key}'")
        if isinstance(value, Table)
        else value
        for key, value in inputs.items()
    }


def _steps_allowed(model: Model, inputs: Mapping[str, Any]) -> int:
    """An array with no time coordinate has one sample for each step."""
    arrays = [*inputs.values(), *model._interventions()]
    timed = (array for array in arrays if "time" in getattr(array, "dims", ()))
    return max((a.sizes["time"] for a in timed if "time" not in a.coords), default=ENDLESS)
