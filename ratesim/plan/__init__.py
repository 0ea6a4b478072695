"""A network as one backend-neutral step program. Knows nothing of numba or torch."""
