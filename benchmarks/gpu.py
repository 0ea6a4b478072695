"""Training, sweeps, a whole-brain fit and sparse coding on a GPU, beside torch and JAX by hand.

python benchmarks/gpu.py [--device cuda] [--only NAME] [--tiny]

Every answer is checked against eager torch's. The exit status is 1 if one is wrong or missing.
"""

import argparse
import signal
import sys
import time
import traceback
from functools import partial

import gpu_workloads as workloads
import numpy as np

TOLERANCE = 2e-3  # of float32 after hundreds of steps
SECONDS = 270  # for everything. A contestant that is still compiling by then is cut off.


class OutOfTime(BaseException):
    pass


def tasks(tiny):
    if tiny:
        return {
            "rnn": partial(workloads.training, size=4, batch=2, steps=3),
            "sweep": partial(workloads.sweep, points=2, size=3, steps=3),
            "noisy": partial(workloads.noisy, trials=2, steps=2, noise=1e-6),
            "large": partial(workloads.large, size=3, steps=3),
            "sheet": partial(workloads.sheet, size=3, steps=3),
            "brain": partial(workloads.brain, size=3, batch=1, steps=4, depth=2),
            "sdpc": partial(workloads.sparse_coding, images=1, side=24, steps=2),
        }
    return {
        **{f"rnn{size}": partial(workloads.training, size=size) for size in (32, 128, 256, 1024)},
        "sweep": workloads.sweep,
        "noisy": workloads.noisy,
        "large": workloads.large,
        "sheet": workloads.sheet,
        "brain": workloads.brain,
        "sdpc": workloads.sparse_coding,
    }


def measure(run, repeats):
    """The best time, the first, and the answer. Each run ends by copying its answer to the host."""
    seconds = []
    while len(seconds) < repeats or (repeats > 1 and sum(seconds[1:]) < 0.2):
        started, answer = time.perf_counter(), run()
        seconds.append(time.perf_counter() - started)
    return min(seconds), seconds[0], *answer


def compare(task, contestants, repeats):
    """Print a line for each contestant, and return the number that failed."""
    baseline, failures = None, 0
    for name, run in contestants.items():
        try:
            seconds, first, answer, kernels = measure(run, repeats)
        except Exception:  # the others' times are still worth having
            traceback.print_exc()
            print(f"{task:7} {name:22} FAILED", flush=True)
            failures += 1
            continue
        baseline = baseline or (seconds, answer)
        error = np.linalg.norm(answer - baseline[1]) / np.linalg.norm(baseline[1])
        failures += not error <= TOLERANCE
        print(
            f"{task:7} {name:22} {1e3 * seconds:8.2f} ms {baseline[0] / seconds:7.2f} "
            f"times as fast, first {first:5.2f} s, "
            f"{'right' if error <= TOLERANCE else 'WRONG'} ({error:.0e}) {kernels or ''}",
            flush=True,
        )
    return failures


def out_of_time(*_):
    raise OutOfTime


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", choices=[*tasks(tiny=False)])
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    options = parser.parse_args(arguments)
    if options.tiny and options.only:
        parser.error("--tiny runs every task")
    print(workloads.describe(options.device))
    before, failures = signal.signal(signal.SIGALRM, out_of_time), 0
    signal.alarm(SECONDS)
    try:
        for task, make in tasks(options.tiny).items():
            if options.only in (None, task):
                failures += compare(task, make(options.device), 1 if options.tiny else 4)
    except OutOfTime:
        print(f"Out of time in {task}. Measure what is left with --only.")
        failures += 1
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
