"""A tower that packs its images or windows for flash-attn makes one packed call for us too."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as windowed
from transformers.models.qwen2_vl import modeling_qwen2_vl as whole_images

from attn_dispatch.integrations.transformers import towers
from tests.support.helpers import int32, targets
from tests.support.small_models import assert_same

GRID = torch.tensor([[1, 8, 6], [2, 4, 4]])
PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 2, "hidden_size": 32}


def tower_and_inputs(name, device="cpu"):
    inputs = {"hidden_states": torch.randn(80, 24).to(device), "grid_thw": GRID.to(device)}
    if name == "qwen2_vl":
        config = whole_images.Qwen2VLVisionConfig(**PATCHES, embed_dim=32)
        tower = whole_images.Qwen2VisionTransformerPretrainedModel(config)
    elif name == "qwen2_5_vl":
        sizes = {"intermediate_size": 32, "out_hidden_size": 32, "window_size": 8}
        config = windowed.Qwen2_5_VLVisionConfig(**PATCHES, **sizes, fullatt_block_indexes=[1])
        tower = windowed.Qwen2_5_VisionTransformerPretrainedModel(config)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2, "image_size": 16}
        config = hf.PixtralVisionConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
        tower = hf.PixtralVisionModel(config)
        pixels = torch.randn(2, 3, 8, 8).to(device)
        inputs = {"pixel_values": pixels, "image_sizes": [(8, 6), (4, 8)]}
    for parameter in tower.parameters():
        if parameter.dim() > 1:
            parameter.detach().normal_(std=0.2)
    tower.set_attn_implementation("attn_dispatch")
    return tower.to(device), inputs


def results_of(tower, inputs):
    tower.zero_grad()
    out = tower(**inputs).last_hidden_state
    out.backward(torch.arange(out.numel(), device=out.device).sin().view_as(out))
    return [out.detach(), *(x.grad for x in tower.parameters() if x.grad is not None)]


def assert_as_eager(tower, inputs):
    results = results_of(tower, inputs)
    tower.set_attn_implementation("eager")
    assert_same(results, results_of(tower, inputs))


@targets(None)
@pytest.mark.parametrize(
    ("name", "counts"), [("qwen2_vl", [3, 3]), ("qwen2_5_vl", [6, 3]), ("pixtral", [2, 2])]
)
def test_each_layer_makes_one_packed_call(backend, device, name, counts, calls, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its convolutions round to TF32
    tower, inputs = tower_and_inputs(name, device)
    assert_as_eager(tower, inputs)
    if "cu_seq_lens_q" not in inspect.getsource(inspect.getmodule(tower)):
        # This version gives flash-attn no offsets, so only its own mask keeps the images apart.
        assert [call.bias is not None for call in calls] == [True, True]
        return
    seen = [(x.params.qkv_format, x.params.mask_tensor, x.bias, x.params.batch_size) for x in calls]
    assert seen == [("thd", None, None, count) for count in counts]


def test_compiled_blocks_read_no_length(graphs, calls):
    tower, inputs = tower_and_inputs("qwen2_5_vl")
    expected, code = results_of(tower, inputs), []
    for block in tower.blocks:
        block.compile(backend=lambda graph, _: code.append(graph.code) or graph, fullgraph=True)
    assert_same(results_of(tower, inputs), expected)
    assert len(calls) == 4
    assert code
    assert not any(".max()" in x or "tolist" in x for x in code)


def test_a_tower_with_a_vocabulary_ignores_the_texts_offsets(calls, monkeypatch):
    monkeypatch.setattr(towers, "_TOWERS", set())
    monkeypatch.setattr(whole_images.Qwen2VLVisionConfig, "vocab_size", 10, raising=False)
    tower, inputs = tower_and_inputs("qwen2_vl")
    assert_as_eager(tower, inputs | {"cu_seq_lens_q": int32([0, 3, 9])})
    assert [call.params.batch_size for call in calls] == [3, 3]


def test_copies_pack_too(calls):
    tower, inputs = tower_and_inputs("qwen2_vl")
    for other in (copy.deepcopy(tower), pickle.loads(pickle.dumps(tower))):
        assert_as_eager(other, inputs)
    assert len(calls) == 4


@pytest.mark.usefixtures("_no_fused_backend")
def test_a_device_with_nothing_fused_gets_no_mask_over_all_windows(monkeypatch):
    masks, sdpa = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "attn_dispatch.integrations.transformers.native.pytorchs_sdpa",
        lambda *args, **options: masks.append(args[3]) or sdpa(*args, **options),
    )
    assert_as_eager(*tower_and_inputs("qwen2_5_vl"))
    assert masks == [None] * 9
