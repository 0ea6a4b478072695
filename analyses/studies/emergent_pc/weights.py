"""Trained networks as compressed arrays: one for each projection, and the loss of each epoch."""

import zipfile
import zlib
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ratesim as rs
from ratesim.analyses.studies.emergent_pc.jobs import MODELS, untrained
from ratesim.storage import atomic


class Trained(NamedTuple):
    """A network, with its mean loss on the training and the test set in each epoch."""

    net: rs.Network
    train_loss: np.ndarray
    test_loss: np.ndarray


def save_trained(path: Path, trained: Trained) -> None:
    """Write the weights in float32, the precision that they were trained in."""
    arrays: dict[str, Any] = {
        name: np.asarray(synapses.w, np.float32) for name, synapses in trained.net.synapses.items()
    }
    with atomic(path) as scratch, scratch.open("wb") as draft:
        np.savez_compressed(
            draft, train_loss=trained.train_loss, test_loss=trained.test_loss, **arrays
        )


def load_trained(path: Path, net: rs.Network) -> Trained:
    """Read a file of `save_trained` into `net`, an untrained network of the same kind."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            for name, synapses in net.synapses.items():
                synapses.w = arrays[name]
            return Trained(net, arrays["train_loss"], arrays["test_loss"])
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise rs.RatesimError(f"'{path}' is damaged. Delete it to train again.") from error


def shipped(model: str) -> Trained:
    """A network that comes with ratesim, and its training history."""
    if model not in MODELS:
        raise rs.RatesimError(f"There is no network {model!r}. Choose from: {', '.join(MODELS)}.")
    with as_file(files(__package__) / "trained" / f"{model}-seed0.npz") as path:
        return load_trained(path, untrained(model))


def pretrained(model: str = "bathtub") -> rs.Network:
    """A network trained on all of MNIST, on the thesis's schedule.

    Parameters
    ----------
    model
        "bathtub" (784 units), "bathtub-extra" (848 units), "srn" or "lstm".
    """
    return shipped(model).net
