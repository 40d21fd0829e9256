"""A user's `score_mod` and `mask_mod`: recorded on each call, and traced once into a `Program`."""
