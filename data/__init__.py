"""Data sets, and ways to turn them into a network's input."""

from ratesim.data.mnist import LabelledImages, download_mnist, load_mnist, mnist_sample
from ratesim.data.sequences import image_sequences, sequence_batches, sequence_indices

__all__ = [
    "LabelledImages",
    "download_mnist",
    "image_sequences",
    "load_mnist",
    "mnist_sample",
    "sequence_batches",
    "sequence_indices",
]
