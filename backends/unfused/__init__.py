"""`unfused`: plain PyTorch, for every call on every device, in blocks of bounded size."""
