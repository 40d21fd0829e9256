"""`triton`: our own fused kernels."""
