"""Sparse Deep Predictive Coding (Boutin, Franciosini, Chavane, Ruffier and Perrinet)."""

from ratesim.models.sdpc.circuit import network
from ratesim.models.sdpc.inference import infer, receptive_fields, reconstruct
from ratesim.models.sdpc.layers import Layer, load_layers, save_layers
from ratesim.models.sdpc.learning import learn

__all__ = [
    "Layer",
    "infer",
    "learn",
    "load_layers",
    "network",
    "receptive_fields",
    "reconstruct",
    "save_layers",
]
