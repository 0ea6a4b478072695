"""The kit behind every file that ratesim keeps, for work of your own that must survive a stop."""

from ratesim.storage.files import atomic
from ratesim.storage.fingerprints import fingerprint
from ratesim.storage.signals import StopSignals

__all__ = ["StopSignals", "atomic", "fingerprint"]
