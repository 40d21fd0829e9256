"""Turning a call's mods into device functions, and into the kernel argument that carries them."""
