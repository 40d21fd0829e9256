"""Fitting a GPU's routes to measurements."""
