"""The ways in which TransformerEngine deals tokens to context-parallel ranks."""

from enum import Enum

__all__ = ["CPLoadBalancingStrategy"]


class CPLoadBalancingStrategy(Enum):
    """How a sequence is cut for context parallelism. Only `DUAL_CHUNK_SWAP` is supported."""

    DUAL_CHUNK_SWAP = "dual_chunk_swap"
    NO_LOAD_BALANCE = "no_load_balance"
