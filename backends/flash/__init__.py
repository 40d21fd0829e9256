"""The FlashAttention family."""
