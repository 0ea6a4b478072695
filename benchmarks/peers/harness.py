"""Build one workload in one simulator, check its answer, and then time it on request.

It prints one line of JSON when it is ready, and the seconds of a run for each line that it reads.

A simulator's script supplies build(workload, args) -> run(steps). Each run restarts from the
initial state and returns {"r": final state, ...}, and may add "loop_s", its own timing of the loop.
"""

import argparse
import sys
import time

import numpy as np
from protocol import Unsupported, peak_megabytes, reply
from workloads import CACHE, SIZES, make

TRANSIENT = 250  # steps; a fixed point would hide a wrong delay


def reference(name, steps, old_rates):
    """The float64 NumPy result, cached on disk."""
    path = CACHE / f"reference_{name}_{steps}_{old_rates and name == 'oja'}.npz"
    if not path.exists():
        import peer_numpy

        np.savez(path, **peer_numpy.build(make(name), None, old_rates)(steps))
    return np.load(path)


def largest_error(name, steps, result, old_rates):
    expected = reference(name, steps, old_rates)
    got = {key: np.ravel(result[key]) for key in expected.files}
    # A simulator may have run only the first settings of the sweep.
    return max(
        float(np.abs(got[key] - expected[key].ravel()[: got[key].size]).max()) for key in got
    )


def main(build, learns_from_old_rates=False):
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=SIZES)
    parser.add_argument("dtype", choices=["float64", "float32"])
    parser.add_argument("--config", default="")
    parser.add_argument("--threads", type=int, default=1, help="Brian 2 and ANNarchy only")
    parser.add_argument(
        "--fraction", type=int, default=1, help="run 1/n of the steps, and scale up"
    )
    args = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    workload = make(args.workload, args.dtype)
    steps = args.steps = workload.steps // args.fraction
    before, started = peak_megabytes(), time.perf_counter()
    try:
        run = build(workload, args)
    except Unsupported as why:
        return reply({"unsupported": str(why)})
    result = run(steps)
    first, added_memory = time.perf_counter() - started, peak_megabytes() - before
    error = largest_error(workload.name, steps, result, learns_from_old_rates)
    if workload.name == "delay":
        error = max(error, largest_error("delay", TRANSIENT, run(TRANSIENT), False))
    reply({"first_seconds": first, "error": error, "added_megabytes": added_memory})
    for _ in sys.stdin:
        del result
        started = time.perf_counter()
        result = run(steps)
        seconds = result.get("loop_s", time.perf_counter() - started)
        reply({"run_seconds": seconds, "scale": args.fraction * result.get("batches", 1)})
    return None
