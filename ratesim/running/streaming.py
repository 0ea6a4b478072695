"""Run with the recording going to a file, in flat memory and with checkpoints."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ratesim.errors import DivergenceError, RatesimError
from ratesim.plan.program import Slot
from ratesim.running.bind import Binding
from ratesim.running.footprint import bytes_per_sample, check_fits
from ratesim.running.recording import Labeller
from ratesim.running.simulation import CHUNK_BYTES, Simulation
from ratesim.running.start import Start
from ratesim.storage import StopSignals, format1, recordings
from ratesim.storage.files import check_netcdf_name, check_writable
from ratesim.storage.journal import recover
from ratesim.storage.locks import exclusive
from ratesim.storage.recordings import GrowingFile, open_recording
from ratesim.storage.store import Store

_BRIEF_SECONDS = 0.2  # for which a run may go without its file, since adding to one takes time


def check_target(path: Path, overwrite: bool, resume: bool, checkpoint_seconds: Any) -> None:
    if overwrite and resume:
        raise RatesimError("overwrite=True and resume=True contradict each other. Pass one.")
    if not isinstance(checkpoint_seconds, int | float) or not checkpoint_seconds >= 0:
        raise RatesimError(f"checkpoint_seconds must be a number, not {checkpoint_seconds!r}.")
    if not (resume and path.is_file()):
        check_netcdf_name(path)
    check_writable(path, overwrite or resume, " To finish an interrupted run, pass resume=True.")


def run_to_file(
    binding: Binding, path: Path, overwrite: bool, resume: bool, checkpoint_seconds: float
) -> xr.DataTree:
    check_fits(binding)
    if binding.model.follows_format1:
        names = format1.unended("run", _aspects(binding), path)
        binding = binding.changed({name: binding.signals[name].unended() for name in names})
    marks = binding.stimuli()
    binding.known_stimuli = lambda: marks
    stream = _Stream(Simulation(binding), path, overwrite)
    try:
        with exclusive(path):
            if resume and path.exists():
                recover(path)
                stream.resume()
            stream.run(checkpoint_seconds)
    except DivergenceError as error:
        error.recording = open_recording(path)
        raise
    except OSError as error:
        raise RatesimError(
            f"Could not go on writing '{path}': {error}. It holds the run up to its last "
            "checkpoint. Make room, and repeat the call with resume=True."
        ) from error
    return open_recording(path)


class _Stream:
    """Samples gather in a buffer that is a whole number of the file's chunks long."""

    def __init__(self, simulation: Simulation, path: Path, overwrite: bool) -> None:
        self._simulation, self._binding = simulation, simulation.binding
        self._labeller = Labeller(self._binding)
        self._path, self._overwrite = path, overwrite
        lags = [history.depth for history in self._binding.plan.histories]
        self._store = Store(path, "run", _aspects(self._binding), lags)
        self._file: GrowingFile | None = None
        self._exists = False
        self._samples = simulation.sampled_steps(
            self._binding.steps.start, self._binding.steps.stop
        )
        sizes = bytes_per_sample(self._binding, constants=True)
        room = max(1, min(len(self._samples), CHUNK_BYTES // (8 + sum(sizes.values()))))
        self._chunk = recordings.samples_per_chunk(max(sizes.values(), default=8), room)
        self._length = room - room % self._chunk
        self._is_brief = room >= len(self._samples)  # and so may be written all at once
        if self._is_brief:  # equal chunks leave no padding
            self._chunk = ceil(room / ceil(room / self._chunk))
            self._length = room + 1
        self._buffers, self._spare = (simulation.buffers(self._length) for _ in range(2))
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._written = 0

    def resume(self) -> None:
        with open_recording(self._path) as recording:
            if "run" not in recording.attrs:
                raise RatesimError(
                    f"'{self._path}' was not streamed by a run, so none can resume it."
                )
            if changed := self._store.changes(recording):
                raise RatesimError(
                    f"'{self._path}' was recorded with another {', '.join(changed)}, so this call "
                    "cannot resume it. Repeat the original call, or choose another path."
                    + format1.advice(changed)
                    * format1.began(recording.attrs)
                )
            start = Start.read(recording)
            if start.step > self._binding.steps.stop:
                raise RatesimError(f"'{self._path}' already goes beyond this duration.")
            self._simulation.engine.write(self._binding.carried_values(start))
        self._simulation.now, self._exists = start.step, True
        self._written = self._taken()

    def run(self, checkpoint_seconds: float) -> None:
        simulation, steps = self._simulation, self._binding.steps
        started = saved_at = time.monotonic()
        try:
            with StopSignals() as signals:
                for count in simulation.chunks(steps, 0, self._steps_that_fit):
                    try:
                        out = {
                            s: a[:, self._taken() % self._length :]
                            for s, a in self._buffers.items()
                        }
                        simulation.advance(count, out)
                    except DivergenceError:
                        self._commit(complete=False, durable=True)
                        raise
                    now, complete = time.monotonic(), simulation.now == steps.stop
                    is_stopping = bool(signals.waiting)
                    is_due = now - saved_at >= checkpoint_seconds or (
                        not self._exists and (not self._is_brief or now - started > _BRIEF_SECONDS)
                    )
                    if complete or is_stopping or is_due:
                        # Waiting for the disk is not worth it for a few seconds of work.
                        self._commit(complete, durable=now - started > 5)
                        saved_at = time.monotonic()
                    elif self._exists and self._taken() % self._length == 0:
                        self._append()
                        self._buffers, self._spare = self._spare, self._buffers
                    if is_stopping:
                        signals.deliver()
        finally:
            self._writer.shutdown()
            if self._file:
                self._file.close()

    def _taken(self) -> int:
        return len(self._simulation.sampled_steps(self._binding.steps.start, self._simulation.now))

    def _steps_that_fit(self) -> int:
        end_of_buffer = (self._taken() // self._length + 1) * self._length
        return self._samples.start + end_of_buffer * self._samples.step - self._simulation.now

    def _pending(self) -> tuple[dict[str, np.ndarray], range]:
        steps = self._samples[self._written : self._taken()]
        arrays = {
            slot: array[:, self._written % self._length :] for slot, array in self._buffers.items()
        }
        return self._labeller.samples(arrays, self._simulation.engine.read, steps), steps

    def _recording(self) -> xr.DataTree:
        final = self._labeller.final_values(self._copy_of, self._simulation.now)
        return self._labeller.tree(*self._pending(), final, self._simulation.now)

    def _copy_of(self, slot: Slot) -> np.ndarray:
        return np.array(self._simulation.engine.read(slot))

    def _append(self) -> GrowingFile:
        """Start writing the samples not yet written, while the simulation goes on."""
        self._finish_writing()
        self._file = self._file or GrowingFile(self._path, self._recording())
        samples, steps = self._pending()
        times = self._labeller.times(steps).values
        self._writing = self._writer.submit(self._file.append, samples, times)
        self._written = self._taken()
        return self._file

    def _finish_writing(self) -> None:
        if self._writing:
            self._writing.result()

    def _commit(self, complete: bool, durable: bool) -> None:
        if self._exists:
            step, varying = self._simulation.now, self._binding.plan.varying
            changing = [
                variable
                for variable in self._binding.program.final
                if self._binding.slot(variable) in varying
            ]
            file, final = self._append(), self._labeller.final_values(self._copy_of, step, changing)
            self._finish_writing()
            file.commit(final, step, complete, durable)
            return
        recording = self._recording()
        recording.attrs |= self._store.attrs("recording") | {"complete": int(complete)}
        recordings.create(
            recording, self._path, self._overwrite, self._chunk, durable or not complete
        )
        self._written, self._exists = self._taken(), True


def _aspects(binding: Binding) -> dict[str, Any]:
    """What a call must repeat to resume a file. Only the duration may grow."""
    batch = binding.batch
    return {
        "network": binding.model,
        "inputs": [(name, s.dims, s.data, s.starts) for name, s in sorted(binding.signals.items())],
        "batch": (batch.sizes, batch.coords, binding.noise.numbers),
        "record": sorted(variable.key for variable in binding.program.recorded),
        "every": binding.every,
        "start": binding.steps.start,
        "seed": binding.seed,
        "plastic": bool(binding.options.plastic),
        "dtype": binding.dtype.name,
        "backend": binding.options.backend,
    } | ({"average": True} if binding.options.average else {})
