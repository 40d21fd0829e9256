"""A layer in a training stack: autocast, recompute, offload, late allocation, copies and files."""

import copy
import json
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attn_dispatch import RotaryPositionEmbedding, TransformerLayer, use_backend
from examples.training.__main__ import main
from tests.support import DATA
from tests.support.helpers import (
    EVERY,
    HAS_GPU,
    assert_near,
    both_passes,
    half,
    int32,
    on_gpus,
    results_of,
    small_layer,
    targets,
    with_dropout,
)

EVERYTHING = {"layer_type": "decoder", "output_layernorm": True, "qk_norm_type": "LayerNorm"}
EVERYTHING |= {"softmax_type": "learnable", "num_gqa_groups": 2, "activation": "geglu"}


@targets(*EVERY)
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_autocast_computes_in_16_bits_and_trains_in_32(backend, device, normalization, ran):
    options = {"normalization": normalization, "qk_norm_type": normalization, "device": device}
    layer, x = small_layer(128, 2, backend=backend, **options), torch.randn(1, 24, 128).to(device)
    call = {"rotary_pos_emb": RotaryPositionEmbedding(64).to(device)(24)}
    found = results_of(torch.autocast(device, half(device))(layer.forward), layer, x, **call)
    assert ran == both_passes(backend)
    assert [result.dtype for result in found] == [half(device)] + [torch.float32] * (len(found) - 1)
    layer.backend = "unfused"
    right = results_of(layer, layer, x, **call)
    assert_near(*([result.to(half(device)) for result in each] for each in (found, right)))


@with_dropout
@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant", "core", "selective", "offload"])
def test_saving_memory_changes_no_gradient(backend, device, kind, ran):
    options = {"hidden_dropout": 0.1, "attention_dropout": 0.3, "drop_path_rate": 0.1}
    options |= {"params_dtype": half(device), "device": device, "fuse_qkv_params": True}
    layer = small_layer(128, 2, **options)
    x = torch.randn(2, 24, 128, dtype=half(device), device=device)
    keep_attention = partial(
        create_selective_checkpoint_contexts, [torch.ops.attn_dispatch.attention_dropout.default]
    )
    frugal = {
        "reentrant": partial(checkpoint, layer, use_reentrant=True),
        "non_reentrant": partial(checkpoint, layer, use_reentrant=False),
        "core": partial(layer, checkpoint_core_attention=True),
        "selective": partial(checkpoint, layer, use_reentrant=False, context_fn=keep_attention),
        "offload": layer,
    }[kind]

    def results(run, saving):
        def forward(x):
            with use_backend(backend), saving:
                return run(x)

        torch.manual_seed(3)
        return results_of(forward, layer, x)

    offload = torch.autograd.graph.save_on_cpu(HAS_GPU) if kind == "offload" else nullcontext()
    found = results(frugal, offload)
    forward, backward = both_passes(backend or layer.last_decision.backend)
    assert ran == [forward] * (1 if kind == "offload" else 2) + [backward]
    assert_near(found, results(layer, nullcontext()))


@targets(*EVERY)
def test_selective_checkpointing_can_keep_attention(backend, device, ran):
    layer = small_layer(128, 2, params_dtype=half(device), device=device, backend=backend)
    x = torch.randn(1, 24, 128, dtype=half(device), device=device)
    kept = [torch.ops.attn_dispatch.attention.default, torch.ops.aten.bmm.default]
    policy = partial(create_selective_checkpoint_contexts, kept)
    run = partial(checkpoint, layer, use_reentrant=False, context_fn=policy)
    found = results_of(run, layer, x, checkpoint_core_attention=True)
    assert ran == both_passes(backend)
    assert_near(found, results_of(layer, layer, x))


@on_gpus(None)
def test_offloading_leaves_only_the_output_on_the_gpu(backend, device):
    layer = small_layer(256, 4, attn_input_format="thd", device=device).bfloat16()
    x = torch.randn(4096, 256, dtype=torch.bfloat16, device=device)
    call = {"cu_seqlens_q": int32([0, 1000, 4096], device), "max_seqlen_q": 4096}
    call["rotary_pos_emb"] = RotaryPositionEmbedding(64).to(device)(4096)
    expected = results_of(layer, layer, x, **call)
    for recompute in (False, True):
        layer.zero_grad()
        before = torch.cuda.memory_allocated()
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            out = layer(x, checkpoint_core_attention=recompute, **call)
        assert torch.cuda.memory_allocated() - before == out.nbytes
        assert torch.equal(out, expected[0])
        del out


@on_gpus(None, "flash_torch", "cudnn_frontend", "sdpa_torch", "triton")
def test_make_graphed_callables_with_dropout(backend, device):
    options = {"attention_dropout": 0.3, "params_dtype": torch.bfloat16, "device": device}
    layer = small_layer(128, 2, backend=backend, **options)
    x = torch.randn(2, 96, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(layer), (x,))
    assert backend in (None, graphed.last_decision.backend)
    both = []
    for module in (layer, graphed):
        torch.manual_seed(4)
        both.append([results_of(module, module, x) for _ in range(2)])
    assert not torch.equal(both[1][0][0], both[1][1][0])
    for expected, found in zip(*both, strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("by_argument", [False, True])
def test_a_layer_made_on_the_meta_device_initialises_as_any_other(by_argument):
    options = {**EVERYTHING, "init_method": partial(torch.nn.init.uniform_, a=-1.0)}
    with nullcontext() if by_argument else torch.device("meta"):
        late = TransformerLayer(16, 24, 4, device="meta" if by_argument else None, **options)
    assert all(parameter.is_meta for parameter in late.parameters())
    x = torch.empty(5, 2, 16, device="meta")
    assert late(x, encoder_output=x).shape == x.shape

    for parameter in late.to_empty(device="cpu").parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    torch.manual_seed(6)
    late.reset_parameters()
    torch.manual_seed(6)
    torch.testing.assert_close(
        late.state_dict(), TransformerLayer(16, 24, 4, **options).state_dict()
    )


def test_copies_and_files_hold_the_whole_layer(tmp_path):
    options = {**EVERYTHING, "backend": "unfused", "init_method": lambda w: w.normal_(0, 0.1)}
    layer, fresh, x = small_layer(**options), small_layer(**options), torch.randn(2, 8, 32)
    out = layer(x, encoder_output=x)
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    fresh.load_state_dict(load_file(tmp_path / "layer.safetensors"))
    copied, unpickled = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    for other in (fresh, copied, unpickled):
        assert torch.equal(other(x, encoder_output=x), out)
        assert other.last_decision.backend == "unfused"

    copied.reset_parameters()
    assert torch.equal(layer(x, encoder_output=x), out)
    with pytest.raises(RuntimeError, match="could not be pickled"):
        unpickled.reset_parameters()


def test_a_module_pickled_by_an_earlier_release_still_runs():
    path = DATA / "dot_product_v1.pt"
    module, q, out = torch.load(path, weights_only=False)
    torch.testing.assert_close(module(q, q, q), out)
    assert module.last_decision.backend == "unfused"


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_the_example_gives_every_contender_one_curve(model, tmp_path, monkeypatch):
    monkeypatch.setattr("examples.training.data.MEAN_DOCUMENT_LENGTH", 20)
    only = "routed,unfused,sdpa,textbook"
    main(model, only=only, lengths="32,64", tokens=128, steps=8, tiny=True, out=tmp_path)
    runs = json.loads((tmp_path / f"{model}.json").read_text())
    curves = torch.tensor([run["losses"] for run in runs if run["length"] == 64])
    assert curves.shape == (4, 8)
    torch.testing.assert_close(
        curves, curves[:1].expand(4, 8), atol=0.01 if HAS_GPU else 1e-4, rtol=0
    )
    assert curves[0, -1] < curves[0, 0] - 0.3
    assert (tmp_path / f"{model}.png").read_bytes().startswith(b"\x89PNG")
