"""The network behind the files in formats/. As a script, it writes those of the present format.

Files of a released format are never written again: later versions must open them as they are.
"""

from pathlib import Path

import numpy as np
import scipy.sparse
import xarray as xr

import ratesim as rs
from ratesim import ms

BATCHES = [
    {"sheet.drive": ((np.arange(48) * 7 + shift) % 11 / 8 - 0.5).reshape(2, 2, 3, 4)}
    for shift in (0, 1)
]


def fixture_network():
    cell = "dr/dt = (-r + tanh(I + prev(I))) / tau + 0.1 * xi / sqrt(tau) \n I : 1"
    cells = rs.Population(
        3, cell, name="E", params={"tau": 10 * ms}, sign="excitatory",
        coords={"unit": ["a", "b", "ç"]}, trainable={"tau": (1 * ms, None)},
    )  # fmt: skip
    cells.r = [0.1, 0.5, 0.9]
    sheet = rs.Population(
        (3, 4), "e = drive - I \n I \n drive", name="sheet", params={"σ": np.ones((3, 4))}
    )
    sheet.drive = np.arange(12).reshape(3, 4) / 10
    maps = rs.Population(
        (2, 1, 2), "dr/dt = I / (5*ms) \n I", name="maps", dims=("atom", "row", "column")
    )
    kernel = rs.connect.conv2d(np.array([1, -1, 1, 1, 2, 0, 0, 0]).reshape(2, 1, 2, 2), stride=2)
    up = rs.Synapses(
        sheet,
        maps,
        "I_post = w * e_pre (summed)",
        w=kernel,
        name="up",
        normalize="l2",
        trainable=True,
    )
    down = rs.Synapses(
        maps, sheet, "I_post = w * r_pre (summed)", w=up.T, name="down", delay=1 * ms
    )
    learning = rs.Synapses(
        cells[1:], cells, "I_post = w * x * r_pre (summed) \n dw/dt = r_pre * r_post * Hz \n x : 1",
        w=scipy.sparse.csr_array([[1, 0], [0.5, 0.25], [0, 2]]), name="learning", bounds=(0, 2),
        delay=np.array([[0, 1], [1.5, 0.5], [1, 1]]) * ms, effect=1,
    )  # fmt: skip
    learning.x = 0.5
    network = rs.Network(cells, sheet, maps, up, down, learning, dt=0.5 * ms, method="heun", seed=3)
    return network.lesion("sheet", [5]).lesion("down", xr.DataArray([True], {"time": [1]}))


def fixture_training(epochs, checkpoint):
    def loss(outputs):
        return outputs["maps.r"].square().sum() + outputs["E.r"].sum()

    return rs.train(
        fixture_network(), BATCHES, loss, epochs=epochs, checkpoint=checkpoint, dtype="float64"
    )


def driven(tau=10 * ms, delay=2 * ms, label="mV", onset="ms", dim="level"):
    """A network and its run's options. Another unit in any argument makes it another call."""
    cell = "dr/dt = (-r + I + drive) / tau \n I : 1 \n drive : 1"
    cells = rs.Population(2, cell, name="P", params={"tau": tau})
    loop = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=np.eye(2) / 2, delay=delay)
    cut = xr.DataArray([[False] * 2, [True, False]], dims=("time", "unit"))
    cut = cut.assign_coords(time=("time", [0, 3], {"units": onset}))
    drive = xr.DataArray([[1.0, 0], [2, 1]], {"time": [0, 2]}, (dim, "time"))
    inputs = {"P.drive": drive.assign_coords({dim: (dim, [1, 2], {"units": label})})}
    network = rs.Network(cells, loop, dt=1 * ms, method="euler").lesion("P", cut)
    return network, {"inputs": inputs, "record": ["P.r"], "backend": "numpy"}


def fixture_atoms(checkpoint, seed=0):
    images = (np.arange(72) * 7 % 11 / 4 - 1).reshape(2, 1, 6, 6)
    layer = rs.models.sdpc.Layer(images[:, :, :3, :3], 0.1)
    options = {"steps": 2, "batch_size": 2, "iterations": 3, "backend": "numpy", "seed": seed}
    return rs.models.sdpc.learn([layer], images, checkpoint=checkpoint, **options)[0][0].atoms


if __name__ == "__main__":
    folder = Path(__file__).with_name("formats") / f"v{rs.storage.version.FORMAT_VERSION}"
    folder.mkdir(parents=True)
    fixture_network().save(folder / "network.nc")
    fixture_network().run(3 * ms, trials=2, backend="numpy", to=folder / "recording.nc")
    fixture_training(1, folder / "checkpoint.nc")
    network, options = driven()
    network.run(4 * ms, to=folder / "driven.nc", **options)
    fixture_atoms(folder / "atoms.npz")
