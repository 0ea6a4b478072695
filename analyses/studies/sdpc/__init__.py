"""Sparse Deep Predictive Coding: feedback shapes association fields, and denoises.

V. Boutin, A. Franciosini, F. Chavane, F. Ruffier and L. Perrinet, arXiv:1902.07651.
"""

from ratesim.analyses.studies.sdpc.dictionaries import pretrained
from ratesim.analyses.studies.sdpc.study import add_arguments, reproduce

__all__ = ["add_arguments", "pretrained", "reproduce"]
