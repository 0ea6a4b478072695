"""MNIST handwritten digits (LeCun, Cortes and Burges; CC BY-SA 3.0)."""

import gzip
import math
import os
import struct
import zlib
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ratesim import RatesimError

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"

# Images then labels, for the training set and then the test set.
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}


class LabelledImages(NamedTuple):
    """`images` (image, y, x) as float32 in 0..1, and one of `labels` for each."""

    images: np.ndarray
    labels: np.ndarray

    def sample(self, per_class: int, seed: int = 0) -> "LabelledImages":
        """Draw `per_class` images of each class at random, or all of a smaller class."""
        rng = np.random.default_rng(seed)
        members = [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]
        chosen = np.sort(np.concatenate([rng.permutation(some)[:per_class] for some in members]))
        return LabelledImages(self.images[chosen], self.labels[chosen])


def mnist_sample() -> tuple[LabelledImages, LabelledImages]:
    """The bundled part of MNIST, which needs no download.

    Returns
    -------
    train, test
        1,000 and 200 images of each digit, drawn at random from the two official sets.
    """
    with (files(__package__) / "samples" / "mnist.npz").open("rb") as file, np.load(file) as arrays:
        return (
            _labelled(arrays["train_images"], arrays["train_labels"]),
            _labelled(arrays["test_images"], arrays["test_labels"]),
        )


def load_mnist(
    folder: str | os.PathLike[str] | None = None, *, url: str = MNIST_URL
) -> tuple[LabelledImages, LabelledImages]:
    """All of MNIST, or any data set in its four-file format.

    Parameters
    ----------
    folder
        Where the four IDX files are: gzipped or not, named ``train-images-idx3-ubyte`` or
        ``train-images.idx3-ubyte``, and in the folder itself or in torchvision's ``MNIST/raw``.
        It is only read. Without it, the files are downloaded once into the user's cache.
    url
        The address to download from.

    Returns
    -------
    train, test
    """
    folder = download_mnist(url=url) if folder is None else Path(folder).expanduser()
    if not folder.is_dir():
        raise RatesimError(f"'{folder}' is not a folder. Name the folder with MNIST's four files.")
    found = {name: _find(folder, name) for name in CHECKSUMS}
    paths = [path for path in found.values() if path]
    if len(paths) < len(found):
        missing = [name for name, path in found.items() if not path]
        raise RatesimError(f"MNIST is incomplete. {_what_to_put(missing, folder, url)}")
    return _read_pair(*paths[:2]), _read_pair(*paths[2:])


def download_mnist(folder: str | os.PathLike[str] | None = None, *, url: str = MNIST_URL) -> Path:
    """Download and checksum those of MNIST's files that `folder` lacks.

    Parameters
    ----------
    folder
        By default ``ratesim/mnist`` in the user's cache folder.
    url
        The address of a folder with the four official gzipped files.

    Returns
    -------
    The folder.
    """
    import pooch

    folder = Path(pooch.os_cache("ratesim") / "mnist" if folder is None else folder).expanduser()
    missing = [name for name in CHECKSUMS if not _find(folder, name)]
    for done, name in enumerate(missing):
        try:
            pooch.retrieve(
                f"{url.rstrip('/')}/{name}", CHECKSUMS[name], name, folder, progressbar=True
            )
        except (OSError, ValueError) as error:
            raise RatesimError(
                f"Could not download {name}. {_what_to_put(missing[done:], folder, url)}\n"
                f"The cause: {error}"
            ) from error
    return folder


def _what_to_put(names: list[str], folder: Path, url: str) -> str:
    return "\n    ".join([f"Put these files, from {url}, in '{folder}':", *names])


def _find(folder: Path, official_name: str) -> Path | None:
    stem = official_name.removesuffix(".gz")
    candidates = (
        folder / place / (spelling + suffix)
        for place in (".", "raw", "MNIST/raw")
        for spelling in (stem, stem.replace("-idx", ".idx"))
        for suffix in (".gz", "")
    )
    return next((path for path in candidates if path.is_file()), None)


def _read_pair(image_path: Path, label_path: Path) -> LabelledImages:
    images, labels = _read_idx(image_path, 3), _read_idx(label_path, 1)
    if len(images) != len(labels):
        raise RatesimError(
            f"'{image_path}' has {len(images)} images, but '{label_path}' has {len(labels)} labels."
        )
    return _labelled(images, labels)


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    content = path.read_bytes()
    # The suffix cannot be trusted: some browsers unpack a download and keep its name.
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise RatesimError(f"'{path}' is damaged ({error}). Fetch it again.") from error
    start = 4 + 4 * ndim
    if len(content) < start or content[:4] != bytes([0, 0, 8, ndim]):
        kind = "images" if ndim == 3 else "labels"
        raise RatesimError(f"'{path}' is not an IDX file of {kind}. Fetch it again.")
    shape = struct.unpack(f">{ndim}I", content[4:start])
    if len(content) - start != math.prod(shape):
        raise RatesimError(
            f"'{path}' is damaged: it announces {math.prod(shape)} values and holds "
            f"{len(content) - start}. Fetch it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _labelled(pixels: np.ndarray, labels: np.ndarray) -> LabelledImages:
    return LabelledImages(pixels / np.float32(255), labels.astype(np.int64))
