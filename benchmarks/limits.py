"""What this machine could do at best: an estimate of each workload's shortest time.

It is the longest of three: reading the weights once a step, doing the multiply-adds at the peak
rate, and waiting for one step's chain of dependent operations, since each step needs the last.
"""

import time

import numba
import numpy as np
from peers.workloads import SIZES

from ratesim.backends.cpu.operators.vectors import PANEL, add, add_scaled, load, store, zero_panel
from ratesim.backends.cpu.runtime.primitives import pointer

PER_TANH = 16  # operations, of which half wait for one another
CHAIN = PER_TANH // 2 + 6  # with the sum of two terms, the bias and the Euler step


@numba.njit(nogil=True)
def read_back_and_forth(values, repeats):
    """Two stretches side by side, and in turning order, which finds the most in the cache."""
    total, blocks = 0, values.shape[1]
    for repeat in range(repeats):
        for turn in range(blocks):
            block = blocks - 1 - turn if repeat % 2 else turn
            one, other = values[0, block], values[1, block]
            for k in range(len(one)):
                total ^= one[k] ^ other[k]
    return total


@numba.njit(parallel=True)
def read(parts, repeats):
    totals = np.zeros(len(parts), np.int64)
    for part in numba.prange(len(parts)):
        totals[part] = read_back_and_forth(parts[part], repeats)
    return totals


@numba.njit
def multiply_add(values, zero, count):
    """Three panels of independent sums, all in registers."""
    start, empty = pointer(values.ctypes.data, zero), zero_panel(zero)
    p, q, r = load(start, 0, empty), load(start, 1, empty), load(start, 2, empty)
    for _ in range(count):
        p, q, r = add_scaled(p, p, zero), add_scaled(q, q, zero), add_scaled(r, r, zero)
    store(start, 0, add(add(p, q), r))


@numba.njit(fastmath={"contract"})
def chain(x, factor, count):
    for _ in range(count):
        x = x * factor + 1.0
    return x


def best_time(work, *arguments):
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        work(*arguments)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def seconds_to_read(size):
    threads = numba.get_num_threads()
    parts = np.ones((threads, 2, max(1, size // (threads * 2 * 8 * 4096)), 4096), np.int64)
    repeats = max(4, int(1e9 / parts.nbytes))
    return best_time(read, parts, repeats) / repeats * size / parts.nbytes


def lower_bound(name, dtype):
    """Seconds, and what sets them."""
    (units, steps), kind, count = SIZES[name], np.dtype(dtype), 10**6
    at_once = 3 * PANEL // kind.itemsize * numba.get_num_threads()
    per_operation = best_time(multiply_add, np.ones(PANEL, kind), kind.type(0), count) / count
    weights = units * units // (100 if name == "sparse" else 1)
    # A sparse weight has a 16-bit index, and a delayed one a 32-bit offset.
    stored = weights * (kind.itemsize + {"sparse": 2, "delay": 4}.get(name, 0))
    # Oja's rule adds 3 operations to a synapse, and the E/I parts 2.
    work = weights * {"oja": 4, "ei": 3}.get(name, 1) + PER_TANH * units
    options = {
        "memory": seconds_to_read(stored),
        "arithmetic": work * (1024 if name == "sweep" else 1) * per_operation / at_once,
        "latency": CHAIN * best_time(chain, 0.1, 0.5, count) / count,
    }
    return steps * max(options.values()), max(options, key=options.get)
