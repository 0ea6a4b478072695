"""Cut the bundled sample from the official files.

python -m ratesim.data.mnist_cut MNIST_FOLDER data/samples/mnist.npz
"""

import argparse
import os
from typing import Any

import numpy as np

from ratesim.data.mnist import LabelledImages, load_mnist


def cut_sample(folder: str | os.PathLike[str]) -> tuple[LabelledImages, LabelledImages]:
    """1,000 training and 200 test images of each class of the data set in `folder`."""
    train, test = load_mnist(folder)
    return train.sample(1000), test.sample(200)


def main() -> None:
    """Write the sample as compressed bytes."""
    parser = argparse.ArgumentParser(description="Cut the bundled MNIST sample.")
    parser.add_argument("folder", help="folder with the four IDX files")
    parser.add_argument("out", help="the .npz file to write")
    options = parser.parse_args()
    arrays: dict[str, Any] = {}
    for name, part in zip(("train", "test"), cut_sample(options.folder), strict=True):
        arrays[f"{name}_images"] = np.rint(255 * part.images).astype(np.uint8)
        arrays[f"{name}_labels"] = part.labels.astype(np.uint8)
    np.savez_compressed(options.out, **arrays)


if __name__ == "__main__":
    main()
