"""A simulation that keeps its samples in memory."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xarray as xr

from ratesim.backends import available_threads
from ratesim.errors import DivergenceError
from ratesim.plan.program import Slot
from ratesim.running.bind import Binding
from ratesim.running.footprint import bytes_per_sample, check_fits, final_bytes
from ratesim.running.free_memory import note_recording
from ratesim.running.recording import Labeller
from ratesim.running.simulation import Simulation

_WORTH_A_THREAD = 1 << 20  # values of input, which take two milliseconds to mark


class Tape:
    """Samples go into one stretch of buffers at a time, and the stretches are joined at the end."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._first = simulation, simulation.now
        self._open: dict[Slot, np.ndarray] = {}
        self.stretches: list[tuple[range, dict[str, np.ndarray]]] = []
        self._bytes, self._final = 0, {v.key for v in simulation.binding.program.final}

    def begin(self, count: int) -> dict[Slot, np.ndarray]:
        """Buffers for the next `count` steps."""
        self.cut()
        simulation = self._simulation
        self._open = simulation.buffers(
            len(simulation.sampled_steps(self._first, self._first + count))
        )
        return self._open

    def cut(self, successor: Binding | None = None) -> None:
        """End the present stretch. Its constants are read now, so they may change afterwards.

        A `successor` may record more: entries of params that it drives, and that were constant.
        """
        simulation = self._simulation
        if steps := simulation.sampled_steps(self._first, simulation.now):
            self.stretches.append((steps, self._samples(steps)))
            self._bytes += sum(array.nbytes for array in self._open.values()) + 8 * len(steps)
        self._first, self._open = simulation.now, {}
        labeller = Labeller(simulation.binding)
        for variable in successor.program.recorded if successor else ():
            for steps, stretch in self.stretches:
                if variable.key not in stretch:
                    stretch |= labeller.samples({}, simulation.engine.read, steps, [variable])

    def play(self, count: int, between: Callable[[], None] = lambda: None) -> None:
        """Take any number of steps, and call `between` wherever the state is whole."""
        simulation, buffers = self._simulation, self.begin(count)
        steps = range(simulation.now, simulation.now + count)
        for length in simulation.chunks(steps, sum(bytes_per_sample(simulation.binding).values())):
            taken = len(simulation.sampled_steps(steps.start, simulation.now))
            out = {slot: array[:, taken:] for slot, array in buffers.items()}
            simulation.advance(length, out)
            between()

    def recording(self, read: Callable[[Slot], np.ndarray]) -> xr.DataTree:
        """`read` gives the final values, which the recording keeps."""
        self.cut()
        simulation, binding = self._simulation, self._simulation.binding
        final = [v for v in binding.program.final if v.key in self._final or "term" in v.attrs]
        labeller, end = Labeller(binding, final), simulation.now
        steps = simulation.sampled_steps(binding.steps.start, end)
        stretches = [samples for _, samples in self.stretches] or [self._samples(steps)]
        samples = stretches[0]
        if len(stretches) > 1:
            axis = len(binding.batch.dims)
            samples = {key: np.concatenate([s[key] for s in stretches], axis) for key in samples}
        tree = labeller.tree(samples, steps, labeller.final_values(read, end), end)
        return note_recording(tree, self._bytes + final_bytes(binding))

    def _samples(self, steps: range) -> dict[str, np.ndarray]:
        simulation = self._simulation
        arrays = self._open or simulation.buffers(0)
        return Labeller(simulation.binding).samples(arrays, simulation.engine.read, steps)


def run_in_memory(binding: Binding) -> xr.DataTree:
    check_fits(binding, len(binding.steps))
    simulation = Simulation(binding)
    tape = Tape(simulation)
    timed = sum(s.data.size for s in binding.given.values() if s.starts is not None)
    with ThreadPoolExecutor(1) as aside:
        if timed > _WORTH_A_THREAD and not binding.known_stimuli and available_threads() > 1:
            binding.known_stimuli = aside.submit(binding.marked_stimuli).result
        try:
            tape.play(len(binding.steps))
        except DivergenceError as error:
            error.recording = tape.recording(simulation.engine.release)
            error.recording.attrs["complete"] = 0
            raise
        return tape.recording(simulation.engine.release)
