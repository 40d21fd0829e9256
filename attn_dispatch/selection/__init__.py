"""Choosing a backend: can it (the matrix), may it (overrides), and which is fastest (routing)."""
