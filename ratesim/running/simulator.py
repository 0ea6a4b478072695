"""A network that is stepped by hand, and whose values can be read and written between steps."""

from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from ratesim.backends.protocol import Advance, Mode
from ratesim.description.signs import Signs, ask_for_effect
from ratesim.description.variables import check_can_be_given, find_variable
from ratesim.errors import DivergenceError, RatesimError
from ratesim.plan.lowering import is_settable, unsettable
from ratesim.plan.program import Slot
from ratesim.running.bind import Binding
from ratesim.running.footprint import bytes_per_sample, check_fits
from ratesim.running.inputs import ENDLESS, Signal
from ratesim.running.ports import PLAIN, Port
from ratesim.running.simulation import Simulation
from ratesim.running.step_check import SHORTEST_RUN
from ratesim.running.tape import Tape
from ratesim.storage import StopSignals
from ratesim.units import with_unit

_WINDOW_STEPS, _WINDOW_BYTES = 1024, 4 << 20  # of inputs, noise and samples that are made ready
_WINDOW_WORK = 1 << 28  # values that a window computes, so that Ctrl-C never waits for long
_SOON = 32  # steps, within which writing weights again makes them an input


class Simulator:
    """A running network. Made by `Network.simulator`.

    ``sim["E.r"]`` is a NumPy copy of any variable, in its declared unit, over the batch dimensions
    and then its own. ``sim["E.drive"] = value`` sets a parameter, a state or weights from now on.
    """

    def __init__(self, binding: Binding) -> None:
        check_fits(binding)
        self._simulation, self._model = Simulation(binding), binding.model
        self._tape, self._ports = Tape(self._simulation), dict[str, Port]()
        self._signs, self._model.fixed_effects = binding.signs, binding.signs.effects()
        self._initial: dict[Slot, np.ndarray] = {}  # written before the first step
        self._prepared: Advance | None = None
        self._ready = 0  # the step at which the prepared ones end
        self._last: dict[Slot, np.ndarray] | None = None  # the last step's, if since overwritten
        self._final = {binding.slot(variable) for variable in binding.program.final}
        self._has_looked = False
        self._written_at = -ENDLESS  # the step of the last write

    @property
    def t(self) -> Any:
        """The present time, in the unit of `dt`."""
        return with_unit(self._model.clock.time(self._simulation.now), self._model.clock.unit)

    def step(self, n: int = 1) -> None:
        """Take `n` steps."""
        simulation = self._simulation
        first = simulation.now
        try:
            if not (type(n) is int and 0 < n <= self._ready - first or self._make_ready(n)):  # noqa: RUF021
                return
            assert self._prepared is not None
            self._last, self._has_looked = None, False
            if n > 1:
                simulation.keep_state()
            simulation.now = first + n  # beforehand, since Ctrl-C acts as the steps return
            self._prepared(first, n, Mode.LAST)
            simulation.check_finite(self._prepared, first if n > 1 else None)
        except DivergenceError as error:
            error.recording = self._recording()
            error.recording.attrs["complete"] = 0
            raise

    def recording(self) -> xr.DataTree:
        """What `run` would have returned for the steps so far. ``start=`` goes on from it."""
        self._simulation.step_check.at_end(self._simulation.engine, self._simulation.now)
        return self._recording()

    def _recording(self) -> xr.DataTree:
        if self._is_unstarted:
            self._look()
        self._ready, last, engine = 0, self._last or {}, self._simulation.engine
        tree = self._tape.recording(lambda s: np.array(last[s] if s in last else engine.read(s)))
        tree.attrs["complete"] = 1
        return tree.copy(deep=True) if len(self._tape.stretches) == 1 else tree

    def __getitem__(self, key: str) -> np.ndarray:
        port = self._ports.get(key) or self._port(key)
        if port.compute:
            port.compute()
        if port.view is not None:
            return port.view.copy()
        return port.shaped(self._present(port), self._simulation.binding.batch.size)

    def __setitem__(self, key: str, value: Any) -> None:
        port = self._ports.get(key) or self._port(key)
        self._has_looked, kind, now = False, type(value), self._simulation.now
        if now - self._written_at >= SHORTEST_RUN:
            self._end_hold()
        self._written_at = now
        fits = kind in PLAIN or (
            kind is np.ndarray
            and value.dtype.kind in "fiub"
            and (value.shape == port.shape or value.shape == port.variable.layout.shape)
        )
        if fits and port.is_free and port.view is not None:
            port.view[...] = value
        else:
            self._write(port, port.flat(value, self._simulation.binding))

    def __repr__(self) -> str:
        now = self._model.clock.describe(self._model.clock.time(self._simulation.now))
        return f"Simulator of {', '.join(self._model.objects)} at t = {now}"

    @property
    def _is_unstarted(self) -> bool:
        return self._simulation.now == self._simulation.binding.steps.start

    def _end_hold(self) -> None:
        """The values that have held since the last write are about to change."""
        simulation, now = self._simulation, self._simulation.now
        held, self._written_at = now - max(self._written_at, simulation.binding.steps.start), now
        simulation.step_check.before_write(simulation.engine, now, held)
        self._ready = min(self._ready, simulation.step_check.due)

    def _make_ready(self, n: Any) -> bool:
        """Prepare a window that holds the next `n` steps, or else take them here."""
        simulation, binding = self._simulation, self._simulation.binding
        if not isinstance(n, Integral) or isinstance(n, bool) or int(n) < 0:
            raise RatesimError(f"step takes a whole number of steps, not {n!r}.")
        if int(n) > (left := binding.steps.stop - simulation.now):
            raise RatesimError(
                f"The inputs have one sample for each of {len(binding.steps)} steps, and {left} "
                "are left. Give them a time coordinate to have their last value hold."
            )
        if n == 0:
            return False
        simulation.step_check.if_due(simulation.engine, simulation.now)
        if int(n) > self._ready - simulation.now:
            self._open_window()
        if type(n) is int and n <= self._ready - simulation.now:
            return True
        check_fits(binding, int(n))
        self._last, self._has_looked, self._ready = None, False, 0
        with StopSignals() as signals:
            self._tape.play(int(n), signals.deliver)
        return False

    def _open_window(self) -> None:
        simulation, binding = self._simulation, self._simulation.binding
        fitting = simulation.longest_chunk(sum(bytes_per_sample(binding).values()), _WINDOW_BYTES)
        brief = _WINDOW_WORK // (binding.plan.work * binding.batch.size)
        left = min(binding.steps.stop, simulation.step_check.due) - simulation.now
        count = max(1, min(_WINDOW_STEPS, fitting, brief, left))
        self._prepared = simulation.prepare(count, self._tape.begin(count))
        self._ready = simulation.now + min(count, left)

    def _look(self) -> None:
        """Work out the definitions of the present state."""
        if not self._has_looked:
            self._keep_last(self._simulation.binding.plan.momentary)
            if self._simulation.now >= self._ready:
                self._open_window()
            assert self._prepared is not None
            self._prepared(self._simulation.now, 1, Mode.LOOK)
            self._has_looked = True

    def _keep_last(self, slots: Any) -> None:
        """Only what a recording ends with. An engine that took no step has computed no other."""
        if not self._is_unstarted:
            read, last = self._simulation.engine.read, self._last or {}
            wanted = self._final.intersection(slots).difference(last)
            self._last = last | {slot: read(slot).copy() for slot in wanted}

    def _port(self, key: str) -> Port:
        binding, variable = self._simulation.binding, find_variable(self._model, key)
        if variable.key not in self._ports:
            if variable.key not in (known.key for known in binding.program.final):
                is_stored = variable.attrs.get("kind") == "parameter"
                if not is_stored or binding.slot(variable) in binding.plan.varying:
                    self._rebind(binding := binding.changed({}, [variable.key]))
            shape = (*binding.batch.shape, *variable.stored_shape)
            self._ports[variable.key] = port = Port(variable, binding.slot(variable), shape)
            self._connect(port)
        return self._ports.setdefault(key, self._ports[variable.key])

    def _connect(self, port: Port) -> None:
        engine, plan = self._simulation.engine, self._simulation.binding.plan
        fed, is_varying = self._fed(port), port.slot in plan.varying
        is_computed = is_varying and fed is None and port.slot not in plan.rates
        port.compute = self._look if is_computed else None
        has_memory = fed is not None or (is_varying and engine.works_in_place)
        is_plain = has_memory and not port.variable.is_sparse
        port.view = self._present(port).reshape(port.shape) if is_plain else None
        if is_computed and is_plain:
            port.compute_apart(self._simulation.binding, engine)

    def _fed(self, port: Port) -> np.ndarray | None:
        """The array from which the engine loads a written value at every step."""
        signal = self._simulation.binding.given.get(port.variable.key)
        is_written = port.written_at > -np.inf and signal is not None
        return signal.data[:, 0] if signal and is_written and signal.starts is not None else None

    def _present(self, port: Port) -> np.ndarray:
        fed = self._fed(port)
        return self._simulation.engine.read(port.slot) if fed is None else fed

    def _write(self, port: Port, flat: np.ndarray) -> None:
        simulation, binding, variable = self._simulation, self._simulation.binding, port.variable
        check_can_be_given(self._model, variable, is_timed=False)
        if not is_settable(binding.program.system, port.slot):
            raise unsettable(binding.program.system, port.slot)
        is_free = port.is_free or self._judge(variable.key, flat)
        binding, plan = simulation.binding, simulation.binding.plan
        if port.slot in plan.rates:
            simulation.engine.write({port.slot: flat})
        elif variable.attrs["kind"] in ("definition", "summed"):  # as the value of its prev()
            self._initial[port.slot], is_free = flat, False
            simulation.engine.write({m: flat for m, of in plan.memories.items() if of == port.slot})
        elif (fed := self._fed(port)) is not None:
            fed[...] = flat
        else:
            self._give(port, flat)
        is_wide = port.slot in simulation.binding.program.twins  # and so is held twice
        port.written_at, port.is_free = simulation.now, is_free and not is_wide
        if self._is_unstarted and binding.origin is None and plan.prime:  # the past follows from it
            engine, port.is_free = simulation.engine, False
            states = {slot: engine.read(slot) for slot in plan.rates}
            engine.write(simulation.binding.primed(self._constants() | self._initial | states))

    def _give(self, port: Port, flat: np.ndarray) -> None:
        """A parameter becomes an input. Weights that seldom change stay fixed, which is faster."""
        binding, now, variable = self._simulation.binding, self._simulation.now, port.variable
        batch, is_constant = (
            binding.batch,
            self._model[variable.owner].has_flag(variable.name, "constant"),
        )
        if is_constant or (variable.wiring and not 0 < now - port.written_at <= _SOON):
            signal = Signal(batch.dims if len(flat) > 1 else (), flat[:, None])
        else:
            data = np.empty((batch.size, 1, port.slot.space.size), binding.dtype)
            data[:, 0] = flat
            signal = Signal(batch.dims, data, np.array([binding.steps.start]))
        changed = binding.changed({variable.key: signal})
        port.written_at = now
        self._rebind(changed)

    def _rebind(self, binding: Binding) -> None:
        """Go on with another plan, from the same state."""
        simulation, old = self._simulation, self._simulation.binding
        self._tape.cut(binding)
        self._keep_last(set(binding.plan.momentary) & set(old.plan.results))
        state = {slot: simulation.engine.read(slot) for slot in old.plan.carried}
        simulation.binding = simulation.step_check.binding = binding
        simulation.start_engine(self._constants() | state)
        self._ready, self._has_looked = 0, False
        for port in self._ports.values():
            port.is_free &= port.slot not in binding.program.twins
            self._connect(port)

    def _constants(self) -> dict[Slot, np.ndarray]:
        return {slot: v for slot, v in self._simulation.binding.values.items() if not slot.wide}

    def _judge(self, key: str, flat: np.ndarray) -> bool:
        """Refuse a value that breaks a limit or a label. Returns whether no value could."""
        signs, effects = self._signs.but({key: flat}), self._model.fixed_effects
        signs.check_weights([key])
        if signs.dale_factors() != self._signs.dale_factors():
            raise RatesimError(f"That value of '{key}' would break Dale's law.")
        turned = [name for name, effect in signs.effects().items() if effect != effects[name]]
        if turned and self._is_unstarted:
            self._model.fixed_effects = signs.effects()
            try:
                self._rebind(self._simulation.binding.changed({}))
            except RatesimError:
                self._model.fixed_effects = effects
                raise
        elif turned:
            for variable in self._simulation.binding.program.recorded:
                if variable.is_split and variable.owner in turned:
                    raise ask_for_effect(self._model[variable.owner], f" once '{key}' is written")
            self._model.fixed_effects = {**effects, **dict.fromkeys(turned)}
            self._simulation.binding = self._simulation.binding.changed({})
        self._signs = signs
        return _ignores(signs, key) and find_variable(self._model, key).name != "w"


def _ignores(signs: Signs, key: str) -> bool:
    anything = signs.but({key: np.array([[-np.inf], [np.inf]])})
    with suppress(RatesimError):
        same_law = anything.dale_factors() == signs.dale_factors()
        return same_law and anything.effects() == signs.effects()
    return False
