"""TransformerEngine's names, positional order and defaults, and what is refused."""

import inspect
import tomllib
from functools import partial
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import attn_dispatch.integrations.transformer_engine as te
from tests.integrations.transformer_engine.support import DEVICE, randn

SIGNATURES = tomllib.loads(Path(__file__).with_name("signatures.toml").read_text())
MODULES = {
    "DotProductAttention": ((2, 8), [(4, 3, 2, 8)] * 3),
    "MultiheadAttention": ((16, 2), [(4, 3, 16)]),
    "TransformerLayer": ((16, 24, 2), [(4, 3, 16)]),
    "Linear": ((16, 24), [(4, 16)]),
    "LayerNormLinear": ((16, 24), [(4, 16)]),
    "LayerNormMLP": ((16, 24), [(4, 16)]),
    "LayerNorm": ((16,), [(4, 16)]),
    "RMSNorm": ((16,), [(4, 16)]),
}
"""Each module's sizes, and the shapes of its inputs."""


def defaults_of(name):
    words = (word.partition("=") for word in SIGNATURES.get(name, "inp").split())
    return {name: eval(value) if value else inspect.Parameter.empty for name, _, value in words}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_transformer_engines(name):
    parameters = inspect.signature(attrgetter(name)(te)).parameters.values()
    positional = [x for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD and x.name != "self"]
    assert [(x.name, x.default) for x in positional] == list(defaults_of(name).items())


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("by_position", [False, True])
def test_every_argument_passes_at_its_default(name, by_position):
    def call(function, signature, *given):
        rest = dict(list(defaults_of(signature).items())[len(given) :])
        return function(*given, *rest.values()) if by_position else function(*given, **rest)

    sizes, shapes = MODULES[name]
    inputs = [randn(*shape) for shape in shapes]
    torch.manual_seed(0)
    expected = getattr(te, name)(*sizes)(*inputs)
    torch.manual_seed(0)
    out = call(call(getattr(te, name), name, *sizes), f"{name}.forward", *inputs)
    assert out.device.type == DEVICE
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    "path",
    [
        "pytorch.TransformerLayer",
        "attention:RotaryPositionEmbedding",
        "attention.rope:apply_rotary_pos_emb",
        "attention.inference:InferenceParams",
        "attention.multi_head_attention:MultiheadAttention",
        "attention.dot_product_attention:DotProductAttention",
        "attention.dot_product_attention.utils:get_attention_backend",
        "distributed:checkpoint",
        "fp8:fp8_model_init",
        "quantization:autocast",
    ],
)
def test_the_paths_that_programs_import_from(path):
    found = resolve_name(f"{te.__name__}{'.' if ':' in path else ':'}{path}")
    assert found is getattr(te, path.replace(":", ".").rpartition(".")[2])


@pytest.mark.parametrize(
    ("name", "options", "call", "words"),
    [
        ("Linear", {"fuse_wgrad_accumulation": True}, {}, "gradient_accumulation_fusion=False"),
        ("LayerNormMLP", {"delay_wgrad_compute": True}, {}, "delay_wgrad_compute=True"),
        ("TransformerLayer", {"fuse_wgrad_accumulation": True}, {}, "fuse_wgrad_accumulation"),
        ("TransformerLayer", {}, {"thd_attention_policies": [{}]}, "policies.*mask_mod"),
        ("MultiheadAttention", {}, {"thd_attention_policies": [{}]}, "policies.*mask_mod"),
        ("DotProductAttention", {}, {"thd_attention_policies": [{}]}, "policies.*mask_mod"),
        ("DotProductAttention", {}, {"score_mod": lambda graph, x, tensors: x}, "cuDNN graph"),
        ("DotProductAttention", {}, {"score_mod_tensors": {}}, "score_mod_tensors.*FlexAttention"),
        ("DotProductAttention", {}, {"qkv_layer": torch.empty(4, 3, 3, 2, 8)}, "qkv_layer alone"),
        ("DotProductAttention", {"tp_size": 4}, {}, "num_gqa_groups is 2; .* 4 ranks"),
        ("DotProductAttention", {"tp_size": 2}, {}, "query_layer has shape .* h=1"),
        ("DotProductAttention", {"tp_group": "world"}, {}, "tp_group is 'world'"),
        ("TransformerLayer", {"tp_size": 2}, {}, "set_parallel_mode is False"),
        ("LayerNormMLP", {"tp_size": 5, "set_parallel_mode": True}, {}, "ffn_hidden_size is 24"),
        ("LayerNormMLP", {"activation": "tanh"}, {}, "activation is 'tanh'"),
        ("Linear", {"tp_size": 5, "parallel_mode": "column"}, {}, "out_features is 24"),
        ("Linear", {"tp_size": 3, "parallel_mode": "row"}, {}, "in_features is 16"),
        ("Linear", {"tp_size": 2, "parallel_mode": "row"}, {}, r"expected \[\.\.\., 8\]"),
        ("Linear", {"parallel_mode": "duplicated"}, {}, "parallel_mode is 'duplicated'"),
        ("Linear", {"parameters_split": {"a": 8, "b": 8}}, {}, "sum to out_features"),
        ("Linear", {"parameters_split": "ab"}, {}, "parameters_split is 'ab'"),
        ("Linear", {"init_method": "normal"}, {}, "init_method is 'normal'"),
        ("LayerNormLinear", {"parallel_mode": "row"}, {}, "parallel_mode is 'row'"),
        ("LayerNorm", {"hidden_size": 16}, {}, "exactly one of normalized_shape"),
        ("RMSNorm", {"elementwise_affine": False}, {}, "elementwise_affine"),
    ],
)
def test_what_we_lack_or_is_wrong_is_refused_by_name(name, options, call, words):
    sizes, shapes = MODULES[name]
    with pytest.raises((ValueError, TypeError), match=words):
        getattr(te, name)(*sizes, **options)(*(randn(*shape) for shape in shapes), **call)


def test_a_missing_name_and_an_unbalanced_order_say_what_to_use():
    with pytest.raises(AttributeError, match=r"use torch\.cuda\.make_graphed_callables"):
        _ = te.make_graphed_callables
    with pytest.raises(ValueError, match=r"no default recipe.*torch\.autocast"):
        te.quantization.get_default_fp8_recipe()
    unbalanced = te.CPLoadBalancingStrategy.NO_LOAD_BALANCE
    with pytest.raises(ValueError, match="expected DUAL_CHUNK_SWAP"):
        te.TransformerLayer(16, 24, 2).set_context_parallel_group(None, [], None, "p2p", unbalanced)


@pytest.mark.parametrize(
    "context", [te.autocast, te.fp8_autocast, te.fp8_model_init, te.quantized_model_init]
)
def test_an_fp8_context_passes_only_when_disabled(context):
    def run(x, enabled):
        with context(enabled):
            return x + 1

    x = torch.ones(2)
    compiled = torch.compile(partial(run, enabled=False), fullgraph=True, backend="eager")
    assert run(x, te.is_fp8_available()).tolist() == compiled(x).tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"enabled=True.*torch\.autocast"):
        run(x, True)
