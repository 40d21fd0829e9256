import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Where the stand-in's modules are built by default."""
NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def scrambled(module):
    """The module, with every parameter far from its initial value."""
    for parameter in module.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    return module
