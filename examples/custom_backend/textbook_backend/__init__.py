"""Imported whenever a backend is chosen, so the kernels are not imported here."""
