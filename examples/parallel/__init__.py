"""Training with data, context and tensor parallelism together."""
