"""The interpreter's operations in torch, and its compiled blocks."""
