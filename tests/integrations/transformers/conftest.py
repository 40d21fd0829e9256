import inspect

import pytest
import transformers as hf


@pytest.fixture
def _no_hub_kernels(monkeypatch):
    """Newer transformers wraps Llama's attention in code that no compiled checkpoint accepts.

    That holds with `sdpa` too, and would keep these graphs from ever reaching us.
    """
    layer = hf.models.llama.modeling_llama.LlamaAttention
    monkeypatch.setattr(layer, "forward", inspect.unwrap(layer.forward))
