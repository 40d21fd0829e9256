"""Small kernels for the parts of a transformer layer around attention."""
