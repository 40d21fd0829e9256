"""The cuDNN family."""
