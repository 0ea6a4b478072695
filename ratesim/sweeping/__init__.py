"""Spread a batch of runs over Dask workers, and keep the parts that finish."""
