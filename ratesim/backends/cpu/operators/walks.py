"""Helpers of the generated loops over synapses."""

from typing import Any

from ratesim.backends.cpu.runtime.primitives import compiled, inlined


@inlined
def in_ring(position: int, size: int) -> int:
    return position + (size & (position >> 63))


@compiled
def list_synapses(geometry: Any, row: int, entry_of: Any, column_of: Any) -> int:
    """The kernel entry and the sending unit of each synapse onto one unit of a convolution."""
    channels, height, width = geometry[0], geometry[1], geometry[2]
    kernel_height, kernel_width, target_height, target_width = (
        geometry[3],
        geometry[4],
        geometry[5],
        geometry[6],
    )
    atom, place = row // (target_height * target_width), row % (target_height * target_width)
    top = place // target_width * geometry[7] - geometry[9]
    left = place % target_width * geometry[8] - geometry[10]
    count = 0
    for channel in range(channels):
        for y in range(max(0, -top), min(kernel_height, height - top)):
            for x in range(max(0, -left), min(kernel_width, width - left)):
                entry_of[count] = (
                    (atom * channels + channel) * kernel_height + y
                ) * kernel_width + x
                column_of[count] = (channel * height + top + y) * width + left + x
                count += 1
    return count
