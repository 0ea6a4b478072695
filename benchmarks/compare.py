"""Run ratesim and its peers side by side, check their answers, and write a table and a chart.

python benchmarks/compare.py [--peers PYTHON] [--only small dense1k] [--rounds 3] [--out DIR]

--peers is the Python of an environment made from peers/requirements.txt. Without it, ratesim is
compared with the plain NumPy loop alone.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

from comparison_report import write_report
from contestants import ROUNDS, Contestant
from peers.workloads import CACHE, SIZES

TOLERANCE = {"float64": 1e-9, "float32": 1e-3}
CORES = len(os.sched_getaffinity(0))


def setups(peer, workload, dtype):
    """The options to try for a peer. Slow ones run a part of the steps, and are scaled up."""
    if peer == "annarchy":
        storage = {"sparse": "csr+simd", "sweep": "csr+simd", "delay": "csr"}.get(
            workload, "dense+simd"
        )
        threads = {"small": [1], "delay": [1, CORES]}.get(workload, [CORES])
        if storage == "dense+simd" and dtype == "float32" and workload != "small":
            storage = "dense"  # its threaded SIMD product does not compile in single precision
        return [["--config", storage, "--threads", n, "--fraction", 5] for n in threads]
    if peer == "brian2":  # it sums on one thread, so only plasticity gains from more
        return [
            ["--threads", n, "--fraction", 10] for n in ([1, CORES] if workload == "oja" else [1])
        ]
    if peer == "pyrates":
        slow = workload in ("delay", "oja")
        return [
            ["--config", "numpy" if workload == "delay" else "jax", "--fraction", 20 if slow else 5]
        ]
    if peer == "numpy":
        return [["--fraction", 5]]
    return [[]]


def checked(python, peer, workload, dtype, options=(), **environment):
    contestant = Contestant(python, f"peer_{peer}", workload, dtype, *options, **environment)
    contestant.peer, contestant.row["options"] = peer, " ".join(map(str, options))
    if not (error := contestant.row.get("error", 0)) <= TOLERANCE[dtype]:
        contestant.row = {"failed": f"wrong answer, off by {error:.1e}"}
    return contestant


def race(pythons, workload, dtype, rounds):
    """The simulators take turns, so that a slow spell of the machine falls on all alike."""
    contestants = [
        checked(python, peer, workload, dtype, options)
        for peer, python in pythons.items()
        for options in setups(peer, workload, dtype)
    ]
    for _ in range(rounds):
        for contestant in contestants:
            contestant.time()
    best = {}
    for contestant in sorted(contestants, key=lambda c: c.row.get("seconds", float("inf"))):
        best.setdefault(contestant.peer, contestant.row)
        contestant.close()
    peers = {peer: best[peer] for peer in pythons}
    return {"workload": workload, "dtype": dtype, "peers": peers}


def first_run(python, peer, options=(), **environment):
    """Seconds to build, compile and run a new model, less the run itself."""
    contestant = checked(python, peer, "small", "float64", options, **environment)
    contestant.time()
    contestant.close()
    return contestant.row["first_seconds"] - contestant.times[0]


def first_runs(peers_python):
    times = defaultdict(list)
    for _ in range(3):
        with tempfile.TemporaryDirectory() as empty:
            for name in ("ratesim, empty cache", "ratesim, from the cache"):
                times[name].append(first_run(sys.executable, "ratesim", RATESIM_CACHE_DIR=empty))
        if peers_python:
            shutil.rmtree(CACHE / "brian2_small_float64__1", ignore_errors=True)
            times["Brian 2"].append(first_run(peers_python, "brian2", ["--fraction", 10]))
    return {name: min(seconds) for name, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    arguments = parser.parse_args()
    pythons = dict.fromkeys(["ratesim", "numpy"], sys.executable)
    if arguments.peers:
        pythons |= dict.fromkeys(["brainpy", "annarchy", "brian2", "pyrates"], arguments.peers)
    rows = []
    for workload, dtype in product(arguments.only, TOLERANCE):
        rows.append(race(pythons, workload, dtype, arguments.rounds))
        for peer, result in rows[-1]["peers"].items():
            print(workload, dtype, peer, result, flush=True)
    results = {"rows": rows, "first_runs": first_runs(arguments.peers)}
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    print(write_report(results, arguments.out))
    if any("failed" in result for row in rows for result in row["peers"].values()):
        sys.exit("Some runs failed or gave a wrong answer: see results.json.")


if __name__ == "__main__":
    main()
