"""Running transformers' architectures as tiny random models, on us and on eager attention."""
