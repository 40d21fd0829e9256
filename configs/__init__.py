"""Data: capabilities per backend, routing per architecture, limits, tile sizes and workloads."""

from importlib.resources import files

ROOT = files(__name__)
