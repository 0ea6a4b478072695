"""A run with every kind of carried state. As a script, it streams to the file that it is given."""

import signal
import sys

import numpy as np

import ratesim as rs

DURATION = 6000


def network():
    rng = np.random.default_rng(0)
    cell = "dr/dt = -r + tanh(I + prev(I) / 2) + 0.3 * xi \n I : 1"
    cells = rs.Population(30, cell, name="P")
    lines = "I_post = w * r_pre (summed) \n dw/dt = 0.01 * (r_pre * r_post - w)"
    delays = rng.integers(1, 8, (30, 30)) / 10
    return rs.Network(
        cells, rs.Synapses(cells, cells, lines, w=rng.normal(size=(30, 30)), delay=delays), dt=0.1
    )


def run(**options):
    return network().run(DURATION, trials=2, every=0.3, record=["P"], progress=False, **options)


if __name__ == "__main__":
    network().run(0.1, trials=2, record=["P"])
    if len(sys.argv) > 2:  # a disk with this many bytes free
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
    rs.running.simulation.CHUNK_SECONDS = 0.02
    run(to=sys.argv[1], resume=True, checkpoint_seconds=0)
