"""Rewrites of a system or a plan, which serve every backend."""
