"""Inputs, chunks, progress and recordings. Knows nothing of how a step is computed."""
