"""The fp64 oracle, the accuracy rule, and conformance cases generated from the matrix."""
