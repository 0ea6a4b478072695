"""Writes images in MNIST's file format, for the tests of its reader and of the study."""

import gzip
import struct

import numpy as np


def idx_bytes(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, train, test, separator="-", suffix=".gz", pack=gzip.compress):
    """`train` and `test` are pairs of pixel bytes and labels."""
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, pair in (("train", train), ("t10k", test)):
        for kind, array in zip(("images", "labels"), pair, strict=True):
            name = f"{prefix}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
            (folder / name).write_bytes(pack(idx_bytes(array)))
    return folder
