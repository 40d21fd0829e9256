"""Data: capabilities per backend, routing per architecture, tile sizes and benchmark workloads."""

from importlib.resources import files

ROOT = files(__name__)
