"""Bundled models, written with the public API alone."""

from ratesim.models import sdpc
from ratesim.models.bathtub import bathtub, convolutional_bathtub, hierarchical_bathtub
from ratesim.models.columns import jansen_rit
from ratesim.models.connectome import hopf_connectome, wong_wang
from ratesim.models.decision import decision_loss, decision_network, decision_trials
from ratesim.models.ei_circuits import (
    inhibition_stabilized,
    interneuron_circuit,
    supralinear,
    wilson_cowan,
)
from ratesim.models.haemodynamics import bold
from ratesim.models.plasticity import inhibitory_plasticity, oja
from ratesim.models.prednet import prednet
from ratesim.models.recurrent import random_tanh, ring

__all__ = [
    "bathtub",
    "bold",
    "convolutional_bathtub",
    "decision_loss",
    "decision_network",
    "decision_trials",
    "hierarchical_bathtub",
    "hopf_connectome",
    "inhibition_stabilized",
    "inhibitory_plasticity",
    "interneuron_circuit",
    "jansen_rit",
    "oja",
    "prednet",
    "random_tanh",
    "ring",
    "sdpc",
    "supralinear",
    "wilson_cowan",
    "wong_wang",
]
