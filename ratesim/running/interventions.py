"""A network's lesions and clamps, as signals on the step grid."""

from dataclasses import replace

from ratesim.description.lesions import lesion_layout
from ratesim.description.model import Model
from ratesim.description.variables import Variable, find_variable
from ratesim.errors import RatesimError
from ratesim.plan.system import clamp_name, lesion_name
from ratesim.running.batch import Batch
from ratesim.running.inputs import Signal, read_signal
from ratesim.units import ONE


def intervention_signals(model: Model, batch: Batch, steps: range) -> dict[str, Signal]:
    signals, clock = {}, model.clock
    for name, masks in model.lesions.items():
        variable = Variable(name, "lesion", lesion_layout(model[name]))
        for position, mask in enumerate(masks):
            signal = read_signal(mask, variable, batch, clock, steps, f"The lesion of '{name}'")
            signals[lesion_name(name, position)] = signal
    for key, clamps in model.clamps.items():
        variable, what = find_variable(model, key), f"The clamp of '{key}'"
        for position, clamp in enumerate(clamps):
            units = read_signal(clamp.units, replace(variable, unit=ONE), batch, clock, steps, what)
            value = read_signal(clamp.value, variable, batch, clock, steps, what)
            if value.starts is not None and value.starts[0] > max(_onset(units), steps.start):
                raise RatesimError(
                    f"{what} has no value before t = {clock.describe(clock.time(value.starts[0]))}."
                    " To begin it later, give units= a time dimension too."
                )
            for part, signal in (("units", units), ("value", value)):
                signals[clamp_name(key, position, part)] = signal
                if variable.attrs["kind"] == "state":
                    starts = None if signal.starts is None else signal.starts - 1
                    signals[clamp_name(key, position, f"next {part}")] = replace(
                        signal, starts=starts
                    )
    return signals


def _onset(mask: Signal) -> int:
    return 0 if mask.starts is None else int(mask.starts[mask.data.any(axis=(0, 2)).argmax()])
