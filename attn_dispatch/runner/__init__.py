"""This package runs an unmodified program on the drop-ins, for `attn-dispatch run`."""
