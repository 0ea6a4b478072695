"""How much memory a run takes."""

from math import prod

from ratesim.running.bind import Binding
from ratesim.running.free_memory import check_memory


def final_bytes(binding: Binding) -> int:
    varying = binding.plan.varying
    copies = [
        binding.batch.size if binding.slot(variable) in varying else 1
        for variable in binding.program.final
    ]
    return binding.dtype.itemsize * sum(
        n * prod(v.stored_shape) for n, v in zip(copies, binding.program.final, strict=True)
    )


def bytes_per_sample(binding: Binding, constants: bool = False) -> dict[str, int]:
    sampled = {binding.plan.window_sums.get(slot, slot) for slot in binding.plan.sampled}
    return {
        variable.key: binding.batch.size * prod(variable.stored_shape) * binding.dtype.itemsize
        for variable in binding.program.recorded
        if constants or binding.slot(variable) in sampled
    }


def check_fits(binding: Binding, steps: int = 0) -> None:
    """With the samples of so many steps in memory."""
    samples = steps // binding.every + 1 if steps and binding.program.recorded else 0
    shares = {key: size * samples for key, size in bytes_per_sample(binding).items()}
    copy = (
        binding.batch.size
        * binding.dtype.itemsize
        * sum(slot.space.size for slot in binding.plan.carried)
    )
    shares |= {
        "time": 8 * samples,
        "the state": final_bytes(binding) + copy,
    }  # kept to locate a NaN
    advice = "Stream it to a file with to='run.nc', select less with record=[...], or thin it "
    advice += "with every=."
    if 2 * shares["the state"] > sum(shares.values()):
        advice = "Run a smaller batch, or let rs.sweep cut it into parts and reduce= each."
    check_memory("The run", shares, advice)
