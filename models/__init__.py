"""Bundled models, written with the public API alone."""

from ratesim.models import sdpc
from ratesim.models.bathtub import bathtub
from ratesim.models.prednet import prednet

__all__ = ["bathtub", "prednet", "sdpc"]
