from ratesim.errors import RatesimError

__all__ = ["RatesimError"]
