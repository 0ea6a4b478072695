"""Rate-based neural networks from equations: compiled, trainable, and labelled."""

import importlib
from typing import Any

from ratesim import connect, storage
from ratesim.description.population import Population
from ratesim.description.subgroup import Subgroup
from ratesim.description.synapses import Synapses
from ratesim.errors import DivergenceError, RatesimError
from ratesim.network import Network, load
from ratesim.running.libraries import load_libraries
from ratesim.running.recorded_cell import RecordedCell
from ratesim.running.simulator import Simulator
from ratesim.storage.recordings import open_recording, save_recording
from ratesim.storage.version import __version__
from ratesim.sweeping.compare import check_step, compare_backends
from ratesim.sweeping.sweep import sweep
from ratesim.training.loop import train
from ratesim.units import Hz, ms, mV, second

__all__ = [
    "DivergenceError",
    "Hz",
    "Network",
    "Population",
    "RatesimError",
    "RecordedCell",
    "Simulator",
    "Subgroup",
    "Synapses",
    "__version__",
    "check_step",
    "compare_backends",
    "connect",
    "load",
    "mV",
    "ms",
    "open_recording",
    "save_recording",
    "second",
    "storage",
    "sweep",
    "train",
]

load_libraries()


def __getattr__(name: str) -> Any:
    """`rs.models`, `rs.analyses` and `rs.data` are imported when they are first used."""
    if name in ("models", "analyses", "data"):
        return importlib.import_module(f"ratesim.{name}")
    raise AttributeError(f"module 'ratesim' has no attribute {name!r}")
