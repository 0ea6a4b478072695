"""How a simulator's script answers the benchmark that started it."""

import json
import re
import sys
import time
from pathlib import Path

MARK = "benchmark: "  # begins each line that is meant for the benchmark


class Unsupported(Exception):
    """The peer has no way to express the workload."""


def reply(values):
    """Marked, since the simulators print too."""
    print(f"\n{MARK}{json.dumps(values)}", flush=True)


def peak_megabytes():
    """Not getrusage, which starts from the parent process's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def turns(warm, block, check):
    """Yields before each piece of work: `warm` times, and then `block` times for each request."""
    started = time.perf_counter()
    yield
    first = time.perf_counter() - started
    yield from range(warm - 1)
    reply({"first_seconds": first, "check": float(check()), "megabytes": peak_megabytes()})
    for _ in sys.stdin:
        yield from range(block // 4)  # threads have gone to sleep meanwhile
        started = time.perf_counter()
        yield from range(block)
        reply({"run_seconds": time.perf_counter() - started, "scale": 1 / block})


def serve(build, warm=1, block=1, check=float):
    """`build()` gives the work, as a function that returns what `check` makes a number of."""
    try:
        work = build()
    except Unsupported as why:
        return reply({"unsupported": str(why)})
    last = []
    for _ in turns(warm, block, lambda: check(last[0])):
        last.clear()  # or two large results would be held at once
        last.append(work())
    return None
