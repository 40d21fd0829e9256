"""The functions that the Hopper kernels are built from, beside those of `triton.device`."""
