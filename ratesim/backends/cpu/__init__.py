"""The numba backend: generated loops for the equations, and tuned operators for the sums."""
