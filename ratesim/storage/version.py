"""The package version, and that of the files it writes."""

from importlib.metadata import version

__version__ = version("ratesim")

FORMAT_VERSION = 1
