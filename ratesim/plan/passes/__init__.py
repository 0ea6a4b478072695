"""Passes from plan to plan. Each serves every backend."""
