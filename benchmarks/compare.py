"""Run ratesim and its peers side by side, check their answers, and write a table and a chart.

python benchmarks/compare.py [--peers PYTHON] [--only small dense1k] [--out DIR]

--peers is the Python of an environment made from peers/requirements.txt. Without it, ratesim is
compared with the plain NumPy loop alone.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from comparison_report import write_report
from limits import lower_bounds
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
    return [["--repeats", 5 if SIZES[workload][0] <= 1000 else 3]]


def measure(python, peer, workload, dtype, options, **environment):
    script = Path(__file__).with_name("peers") / f"peer_{peer}.py"
    command = [python, script, workload, dtype, *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        return {"failed": done.stderr.strip().splitlines()[-1:]}
    row = json.loads(done.stdout.splitlines()[-1])
    if not row.get("error", 0) <= TOLERANCE[dtype]:
        return {"failed": f"wrong answer, off by {row['error']:.1e}"}
    return row | {"options": " ".join(map(str, options))}


def first_runs(peers_python):
    """Seconds to build, compile and run a new model, less the run itself."""
    with tempfile.TemporaryDirectory() as empty:
        times = {
            name: measure(
                sys.executable, "ratesim", workload, "float64", [], RATESIM_CACHE_DIR=empty
            )
            for name, workload in (
                ("ratesim, empty cache", "small"),
                ("ratesim, from the cache", "small"),
            )
        }
    if peers_python:
        shutil.rmtree(CACHE / "brian2_small_float64__1", ignore_errors=True)
        times["Brian 2"] = measure(peers_python, "brian2", "small", "float64", ["--fraction", 10])
    return {name: row.get("setup_seconds") for name, row in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    arguments = parser.parse_args()
    pythons = dict.fromkeys(["ratesim", "numpy"], sys.executable)
    if arguments.peers:
        pythons |= dict.fromkeys(["brainpy", "annarchy", "brian2", "pyrates"], arguments.peers)
    bounds, rows = lower_bounds(), []
    for workload in arguments.only:
        for dtype in TOLERANCE:
            row = {
                "workload": workload,
                "dtype": dtype,
                "bound": bounds[workload, dtype],
                "peers": {},
            }
            for peer, python in pythons.items():
                tries = [
                    measure(python, peer, workload, dtype, options)
                    for options in setups(peer, workload, dtype)
                ]
                row["peers"][peer] = min(
                    tries, key=lambda result: result.get("seconds", float("inf"))
                )
                print(workload, dtype, peer, row["peers"][peer], flush=True)
            rows.append(row)
    results = {"rows": rows, "first_runs": first_runs(arguments.peers)}
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    print(write_report(results, arguments.out))
    if any("failed" in result for row in rows for result in row["peers"].values()):
        sys.exit("Some runs failed or gave a wrong answer: see results.json.")


if __name__ == "__main__":
    main()
