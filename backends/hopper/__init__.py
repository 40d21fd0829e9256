"""Our kernels for Hopper GPUs, in Gluon: warp-specialised, persistent, and fed by TMA."""
