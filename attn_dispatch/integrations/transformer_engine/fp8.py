"""The older home of the FP8 contexts, from which many programs import them."""

from attn_dispatch.integrations.transformer_engine.quantization import fp8_autocast, fp8_model_init

__all__ = ["fp8_autocast", "fp8_model_init"]
