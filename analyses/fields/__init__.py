"""Receptive fields, interaction maps and association fields."""
