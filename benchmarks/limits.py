"""What this machine could do at best: a lower bound on each workload's time.

The bound is the longest of three: reading the weights once a step, doing the multiply-adds at the
peak rate, and waiting for one tanh after another, since each step needs the last.
"""

import math
import time

import numba
import numpy as np
from peers.workloads import SIZES

FAST = {"fastmath": True, "parallel": True}


@numba.njit(**FAST)
def read(parts, repeats):
    totals = np.zeros(len(parts))
    for part in numba.prange(len(parts)):
        for repeat in range(repeats):
            # Back and forth, which finds the most in the cache.
            for block in range(parts.shape[1]):
                values, total = parts[part, -1 - block if repeat % 2 else block], 0
                for k in range(len(values)):
                    total ^= values[k]
                totals[part] += total
    return totals


@numba.njit(fastmath=True)
def chain(x, count):
    for _ in range(count):
        x = math.tanh(x + 0.5)
    return x


def best_time(work, *arguments):
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        work(*arguments)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def seconds_to_read(size):
    threads = numba.get_num_threads()
    parts = np.ones((threads, max(1, size // (threads * 8 * 2048)), 2048), np.int64)
    repeats = max(2, int(2e9 / parts.nbytes))
    return best_time(read, parts, repeats) / repeats * size / parts.nbytes


def lower_bounds():
    """For each (workload, dtype): seconds, and what sets them."""
    bounds, latency = {}, best_time(chain, 0.1, 10**6) / 10**6
    for dtype in ("float64", "float32"):
        square, itemsize = np.ones((1500, 1500), dtype), np.dtype(dtype).itemsize
        per_multiply_add = best_time(np.matmul, square, square) / 1500**3
        for name, (units, steps) in SIZES.items():
            weights = units * units // (100 if name == "sparse" else 1)
            stored = weights * (itemsize + {"sparse": 2, "delay": 4}.get(name, 0))
            # About 16 operations make a tanh; Oja's rule adds 3 to a synapse, and E/I 2.
            work = weights * {"oja": 4, "ei": 3}.get(name, 1) + 16 * units
            options = {
                "memory": seconds_to_read(stored),
                "arithmetic": work * (1024 if name == "sweep" else 1) * per_multiply_add,
                "latency": latency,
            }
            bounds[name, dtype] = steps * max(options.values()), max(options, key=options.get)
    return bounds
