"""Data sets, and ways to turn them into a network's input."""

from ratesim.data.connectome import conduction_delays, read_connectome
from ratesim.data.edges import read_edges
from ratesim.data.images import load_images, sample_photographs, sample_portraits
from ratesim.data.matrices import read_matrix
from ratesim.data.mnist import LabelledImages, download_mnist, load_mnist, mnist_sample
from ratesim.data.movies import panning_movies
from ratesim.data.patches import contour_path, draw_patches, flanked_target
from ratesim.data.preprocessing import (
    fade_border,
    has_black_bars,
    normalize_contrast,
    preprocess,
    whiten,
    z_score,
)
from ratesim.data.sequences import (
    image_sequences,
    scale_variation,
    sequence_batches,
    sequence_indices,
)
from ratesim.data.stimuli import grating, pulse, sinusoid, staircase, step
from ratesim.data.stl10 import download_stl10, load_stl10

__all__ = [
    "LabelledImages",
    "conduction_delays",
    "contour_path",
    "download_mnist",
    "download_stl10",
    "draw_patches",
    "fade_border",
    "flanked_target",
    "grating",
    "has_black_bars",
    "image_sequences",
    "load_images",
    "load_mnist",
    "load_stl10",
    "mnist_sample",
    "normalize_contrast",
    "panning_movies",
    "preprocess",
    "pulse",
    "read_connectome",
    "read_edges",
    "read_matrix",
    "sample_photographs",
    "sample_portraits",
    "scale_variation",
    "sequence_batches",
    "sequence_indices",
    "sinusoid",
    "staircase",
    "step",
    "whiten",
    "z_score",
]
