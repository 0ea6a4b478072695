"""One training update in ratesim, in jitted JAX and in eager torch, with the losses checked.

python benchmarks/fitting.py [--peers PYTHON] [--only rnn64 brain]

--peers is the Python of an environment made from peers/requirements.txt. Without it, JAX is left
out.
"""

import argparse
import math
import os
import statistics
import sys

from contestants import ROUNDS, Contestant, race
from peers.fitting_workloads import FEATURES, FURTHER, TUNED, WORKLOADS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    peers = {"JAX": arguments.peers} if arguments.peers else {}
    peers["torch"] = sys.executable
    print(f"| Workload | `rs.train` | The module | {' | '.join(peers)} | Ratio | Memory |")
    print("|---" * (len(peers) + 5) + "|")
    ratios = {}
    for name in arguments.only:
        own = ("train", "module")
        contestants = {way: Contestant(sys.executable, "fitting_ratesim", name, way) for way in own}
        for peer, python in peers.items():
            contestants[peer] = Contestant(python, f"fitting_{peer.lower()}", name)
        # Each draws its own noise.
        rows = race(contestants, 0.1 if "noise" in name else 1e-3, arguments.rounds)
        times = {key: 1000 * row["seconds"] for key, row in rows.items()}
        ratios[name] = min(times.get(p, math.inf) for p in peers) / max(times[way] for way in own)
        cells = " | ".join(f"{times[key]:.3g}" if key in times else "" for key in contestants)
        memory = f"{rows['train']['megabytes'] / 1000:.2f} GB"
        print(f"| {name} | {cells} | {ratios[name]:.2f} | {memory} |", flush=True)
    groups = {"the first": TUNED, "the further": FURTHER, "the features'": FEATURES}
    for label, names in (groups | {"all": WORKLOADS}).items():
        if set(names) <= set(ratios):
            mean = statistics.geometric_mean(ratios[name] for name in names)
            print(f"Geometric mean of {label} {len(names)}: {mean:.2f}")


if __name__ == "__main__":
    main()
