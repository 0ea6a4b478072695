"""Equation text to checked expression trees. Knows nothing of networks."""
