"""Run with the whole recording in memory."""

from math import prod

import xarray as xr

from ratesim.errors import DivergenceError
from ratesim.running.free_memory import check_memory, note_recording
from ratesim.running.job import Job
from ratesim.running.recording import Labeller
from ratesim.running.simulation import Simulation


def final_bytes(job: Job) -> int:
    varying = job.plan.varying
    copies = [job.batch.size if job.slot(variable) in varying else 1 for variable in job.final]
    return job.dtype.itemsize * sum(
        n * prod(v.stored_shape) for n, v in zip(copies, job.final, strict=True)
    )


def bytes_per_sample(job: Job, constants: bool = False) -> dict[str, int]:
    sampled = set(job.plan.sampled)
    return {
        variable.key: job.batch.size * prod(variable.stored_shape) * job.dtype.itemsize
        for variable in job.recorded
        if constants or job.slot(variable) in sampled
    }


def check_fits(job: Job, every: int | None = None) -> None:
    """Without `every`, no samples stay in memory."""
    samples = len(job.steps) // every + 1 if every and job.recorded else 0
    shares = {key: size * samples for key, size in bytes_per_sample(job).items()}
    copy = job.batch.size * job.dtype.itemsize * sum(slot.space.size for slot in job.plan.carried)
    shares |= {"time": 8 * samples, "the state": final_bytes(job) + copy}  # kept to locate a NaN
    advice = "Stream it to a file with to='run.nc', select less with record=[...], or thin it "
    advice += "with every=."
    if 2 * shares["the state"] > sum(shares.values()):
        advice = "Run a smaller batch, or let rs.sweep cut it into parts and reduce= each."
    check_memory("The run", shares, advice)


def run_in_memory(simulation: Simulation, labeller: Labeller, progress: bool) -> xr.DataTree:
    steps = simulation.job.steps
    arrays = simulation.buffers(len(simulation.sampled_steps(steps.start, steps.stop)))

    def recording() -> xr.DataTree:
        engine, end = simulation.engine, simulation.step
        sampled = simulation.sampled_steps(steps.start, end)
        samples = labeller.samples(arrays, engine.read, sampled)
        tree = labeller.tree(samples, sampled, labeller.final_values(engine.release, end), end)
        size = sum(array.nbytes for array in arrays.values()) + 8 * len(sampled) * bool(samples)
        return note_recording(tree, size + final_bytes(simulation.job))

    try:
        for count in simulation.chunks(progress, sum(bytes_per_sample(simulation.job).values())):
            taken = len(simulation.sampled_steps(steps.start, simulation.step))
            out = {slot: array[:, taken:] for slot, array in arrays.items()}
            simulation.advance(count, out, is_last=simulation.step + count == steps.stop)
    except DivergenceError as error:
        error.recording = recording()
        error.recording.attrs["complete"] = 0
        raise
    return recording()
