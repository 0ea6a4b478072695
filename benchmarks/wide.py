"""Assorted models in ratesim, jitted JAX, NumPy and neurolib, with the answers checked.

python benchmarks/wide.py [--peers PYTHON] [--only field wc:lesion | --all] [--rounds 3] [--cached]

--peers is the Python of an environment with JAX and neurolib, as `make bench` makes it. Without
it, ratesim is compared with the NumPy loops alone. ratesim's first run has an empty compile cache,
unless --cached. --all adds the small form of each model from a paper, in which the fixed cost of
a call counts most, and of each kind of wiring.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from contestants import ROUNDS, Contestant, race

sys.path.append(str(Path(__file__).with_name("peers")))  # its scripts import each other

from wide_papers_workloads import PAPERS
from wide_wirings_workloads import WIRINGS
from wide_workloads import ASSORTED, NOISY

WORKLOADS = ASSORTED | PAPERS | WIRINGS
USUAL = [name for name in WORKLOADS if not name.endswith(":small")]
NAMES = {"jax": "JAX", "numpy": "NumPy", "neurolib": "neurolib"}


def measure(name, pythons, rounds, cached):
    family = "wide_papers" if name in PAPERS else "wide_wirings" if name in WIRINGS else "wide"
    with tempfile.TemporaryDirectory() as empty:
        cache = {} if cached else {"RATESIM_CACHE_DIR": empty}
        contestants = {"ratesim": Contestant(sys.executable, f"{family}_ratesim", name, **cache)}
        for peer, python in pythons.items():
            contestants[NAMES[peer]] = Contestant(python, f"{family}_{peer}", name)
        # Each draws its own noise, or its own first direction for a Lyapunov exponent.
        tolerance = 0.2 if "adaptation" in name else 0.05 if name.startswith(NOISY) else 1e-4
        return race(contestants, tolerance, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=USUAL)
    parser.add_argument("--all", dest="only", action="store_const", const=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--cached", action="store_true")
    arguments = parser.parse_args()
    available = dict.fromkeys(NAMES if arguments.peers else (), arguments.peers)
    available["numpy"] = sys.executable
    first = "First run, cached" if arguments.cached else "First run, cold"
    print(f"| Workload | ratesim | Best peer | Ratio | {first} |\n{'|---' * 5}|")
    ratios = {}
    for name in arguments.only:
        pythons = {peer: available[peer] for peer in WORKLOADS[name].split() if peer in available}
        if not pythons:
            print(f"| {name} | | needs --peers | | |")
            continue
        rows = measure(name, pythons, arguments.rounds, arguments.cached)
        own, best = rows.pop("ratesim"), min(rows, key=lambda peer: rows[peer]["seconds"])
        ratios[name] = rows[best]["seconds"] / own["seconds"]
        times = f"{own['seconds']:.3f} s | {rows[best]['seconds']:.3f} s, {best}"
        print(
            f"| {name} | {times} | {ratios[name]:.2f} | {own['first_seconds']:.1f} s |", flush=True
        )
    if ratios:
        print(
            f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}"
        )
        print(f"Losses: {', '.join(name for name in ratios if ratios[name] < 1) or 'none'}")


if __name__ == "__main__":
    main()
