"""Lesion studies with controls."""
