"""Predictive coding emerges from minimising activity.

E. de Groot, "Predictive Coding as an Emergent Phenomenon", MSc thesis, Utrecht University, 2020.
"""

from ratesim.analyses.studies.emergent_pc.study import add_arguments, reproduce
from ratesim.analyses.studies.emergent_pc.weights import pretrained

__all__ = ["add_arguments", "pretrained", "reproduce"]
