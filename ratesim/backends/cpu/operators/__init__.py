"""The ready-made operators and functions that generated code calls."""
