"""Rate-based neural networks from equations: compiled, trainable, and labelled."""

from ratesim import connect
from ratesim.compare import compare_backends
from ratesim.description.population import Population, Subgroup
from ratesim.description.synapses import Synapses
from ratesim.errors import DivergenceError, RatesimError
from ratesim.network import Network, load
from ratesim.training.loop import train
from ratesim.units import Hz, ms, mV, second
from ratesim.version import __version__

__all__ = [
    "DivergenceError",
    "Hz",
    "Network",
    "Population",
    "RatesimError",
    "Subgroup",
    "Synapses",
    "__version__",
    "compare_backends",
    "connect",
    "load",
    "mV",
    "ms",
    "second",
    "train",
]
