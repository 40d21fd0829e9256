"""The shapes and options of TransformerEngine's own attention tests, against the oracle.

On a GPU its long sequences and its heads are a quarter of their size, so that the oracle fits many
times over. On a CPU everything is tiny.
"""

from itertools import accumulate, product
from typing import NamedTuple

import pytest
import torch

import attn_dispatch.integrations.transformer_engine as te
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import assert_acceptable, int32


class Config(NamedTuple):
    b: int
    sq: int
    skv: int
    h: int
    d: int
    groups: int | None = None
    dv: int | None = None
    mask: str = "no_mask"
    window: tuple[int, int] | None = None
    bias: str | None = None
    """The shape of a bias, "alibi", or "alibi_h" and "alibi_bh" for slopes of that shape."""
    softmax: str = "vanilla"
    softcap: float = 0.0
    max_logit: bool = False
    layout: str | None = None
    gaps: bool = False
    checkpoint: bool = False


SHORT, SHORT_CROSS = Config(4, 128, 128, 16, 64), Config(2, 128, 256, 16, 64)
LONG, LONG_CROSS = Config(2, 2048, 2048, 24, 128), Config(2, 2048, 4096, 24, 128)
STEP = Config(8, 1, 2048, 16, 128)
MASKS = (
    *("no_mask", "causal", "causal_bottom_right"),
    *("padding", "padding_causal", "padding_causal_bottom_right"),
)
LAYOUTS = ("{0}3hd", "{0}h3d", "{0}hd_{0}2hd", "{0}hd_{0}h2d", "{0}hd_{0}hd_{0}hd")
THD, SBHD = "thd_thd_thd", "sbhd_sbhd_sbhd"
SUITES = {
    "base": [
        *(SHORT, SHORT_CROSS, LONG, LONG_CROSS),
        *(STEP._replace(d=d) for d in (128, 192, 256, 512, 1024)),
        *(STEP._replace(sq=128, d=d) for d in (192, 512, 1024)),
        *(x._replace(checkpoint=True) for x in (SHORT_CROSS, LONG_CROSS)),
    ],
    "mask": [
        shape._replace(mask=mask)
        for mask in MASKS[1:]
        for shape in (LONG._replace(h=16, d=64), LONG._replace(groups=1), LONG_CROSS, STEP)
    ]
    + [STEP._replace(d=256, mask=MASKS[-1]), SHORT._replace(mask="arbitrary")],
    "bias": [
        shape._replace(mask=mask, bias=bias)
        for mask in ("no_mask", "padding", "causal", "padding_causal")
        for shape, bias in product((LONG, LONG_CROSS), ("1hss", "alibi"))
    ]
    + [SHORT._replace(bias="1hss"), SHORT_CROSS._replace(bias="1hss", mask="padding_causal")],
    "bias_shape": [LONG._replace(bias=shape) for shape in ("11ss", "b1ss", "bhss", "111s")],
    "alibi": [
        shape._replace(mask="causal", bias=bias)
        for shape, bias in product((LONG, LONG_CROSS), ("alibi_h", "alibi_bh"))
    ],
    "window": [
        shape._replace(mask=mask, layout=layout, window=(2, 0 if "causal" in mask else 2))
        for shape in (LONG._replace(groups=4), LONG_CROSS)
        for mask, layout in [*product(MASKS, [SBHD]), *product(MASKS[3:], [THD])]
    ],
    "sinks": [
        Config(2, 2048, 2048, 64, 64, 8, None, mask, window, None, softmax, layout=layout)
        for softmax in ("off-by-one", "learnable")
        for mask, window, layout in (
            *((mask, None, None) for mask in ("no_mask", "causal", "padding")),
            ("causal", (128, 0), None),
            *(("padding_causal", (128, 0), layout) for layout in (None, THD)),
        )
    ],
    "softcap": [SHORT._replace(softcap=50.0), LONG._replace(mask="padding_causal", softcap=0.5)],
    "max_logit": [
        x._replace(max_logit=True)
        for x in (
            *(LONG_CROSS, LONG._replace(mask="causal"), STEP._replace(mask="padding_causal")),
            LONG._replace(mask="padding_causal", layout=THD),
            STEP._replace(sq=128, d=192, bias="1hss"),
            STEP._replace(sq=128, d=512, mask="causal", window=(20, 0)),
        )
    ],
    "mla": [
        *(SHORT._replace(dv=128), SHORT_CROSS._replace(dv=128)),
        SHORT_CROSS._replace(d=192, dv=128),
        *(x._replace(mask="causal", dv=64) for x in (LONG, LONG_CROSS)),
        LONG_CROSS._replace(mask="causal", d=192, dv=128),
        *(STEP._replace(d=d, dv=dv) for d, dv in ((128, 64), (256, 128), (192, 128), (160, 128))),
        STEP._replace(d=160),
    ],
    "layout": [
        SHORT._replace(mask=mask, layout=layout.format(axes))
        for axes, layout, mask in product(("sb", "bs"), LAYOUTS, ("causal", "padding_causal"))
    ]
    + [
        SHORT._replace(mask="padding_causal", layout=layout.format("t"), gaps=gaps)
        for layout, gaps in product(LAYOUTS, (False, True))
    ]
    + [LONG_CROSS._replace(mask=mask, layout="thd_t2hd", gaps=True) for mask in MASKS[3:]],
}


def scaled(config, device):
    if device == "cpu":
        lengths, d = {1: 1, 128: 9, 256: 14, 2048: 19, 4096: 26}, config.d // 8
        config = config._replace(b=min(config.b, 3), d=d, dv=config.dv and config.dv // 8)
        config = config._replace(
            window=config.window and (min(config.window[0], 5), config.window[1])
        )
    else:
        lengths = {1: 1, 128: 128, 256: 256, 2048: 512, 4096: 1024}
    heads = config.h // 4
    groups = heads if config.groups is None else {1: 1, 4: 2, 8: 2}[config.groups]
    sq, skv = lengths[config.sq], lengths[config.skv]
    return config._replace(sq=sq, skv=skv, h=heads, groups=groups, dv=config.dv or config.d)


def layout_of(config):
    can_pack = config.d == config.dv and config.groups == config.h
    if config.sq == config.skv:
        return config.layout or ("sb3hd" if can_pack else SBHD)
    return config.layout or ("bshd_bs2hd" if can_pack else "bshd_bshd_bshd")


def side(name, config, most, device):
    """The lengths' arguments, the padding mask and the number of packed rows."""
    lengths = torch.full([config.b], most)
    if "padding" in config.mask:
        lengths = torch.randint(1, most + 1, [config.b])
    arguments = {f"cu_seqlens_{name}": int32([0, *accumulate(lengths.tolist())], device)}
    mask = (torch.arange(most) >= lengths[:, None])[:, None, None].to(device)
    if config.gaps:
        lengths = lengths + torch.randint(1, 4, [config.b])
        arguments[f"cu_seqlens_{name}_padded"] = int32([0, *accumulate(lengths.tolist())], device)
    return arguments | {f"max_seqlen_{name}": most}, mask, int(lengths.sum())


def slopes_of(heads):
    """The slopes of the ALiBi paper."""
    power = 1 << (heads.bit_length() - 1)
    finer = [2 ** (-4 * i / power) for i in range(1, 2 * power, 2)]
    return torch.tensor([*(2 ** (-8 * i / power) for i in range(1, power + 1)), *finer][:heads])


def as_layers(layout, q, k, v):
    if "3" in layout:
        axis = -3 if layout.endswith("3hd") else -2
        return {"qkv_layer": torch.stack((q, k, v), axis), "qkv_interleave_dim": axis}
    if "2" in layout:
        axis = -3 if layout.endswith("2hd") else -2
        return {"query_layer": q, "kv_layer": torch.stack((k, v), axis), "qkv_interleave_dim": axis}
    return {"query_layer": q, "key_layer": k, "value_layer": v}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "config",
    [pytest.param(x, id=f"{name}{i}") for name in SUITES for i, x in enumerate(SUITES[name])],
)
def test_both_passes_match_the_oracle(config, device, ran):
    c = scaled(config, device)
    layout, dtype = layout_of(c), torch.bfloat16 if device == "cuda" else torch.float32
    qkv_format, is_self = layout.split("_")[0].replace("3", ""), c.sq == c.skv
    of_q, mask_q, rows_q = side("q", c, c.sq, device)
    of_kv, mask_kv, rows_kv = side("kv", c, c.skv, device)
    if is_self:
        of_kv, rows_kv = {name.replace("_q", "_kv"): x for name, x in of_q.items()}, rows_q

    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    def tokens(length, rows):
        return {"sbhd": (length, c.b), "bshd": (c.b, length), "thd": (rows,)}[qkv_format]

    arguments = {
        "q": random(*tokens(c.sq, rows_q), c.h, c.d),
        "k": random(*tokens(c.skv, rows_kv), c.groups, c.d),
        "v": random(*tokens(c.skv, rows_kv), c.groups, c.dv),
        "qkv_format": qkv_format,
        "attn_mask_type": c.mask,
        "window_size": c.window,
        "softcap": c.softcap or None,
        "return_max_logit": c.max_logit,
    }
    # As in TransformerEngine's tests, a call has the lengths under every mask type.
    call = of_q | of_kv | {"checkpoint_core_attention": c.checkpoint, "pad_between_seqs": c.gaps}
    if "padding" in c.mask:
        arguments |= of_q | of_kv
        if qkv_format != "thd":
            call["attention_mask"] = mask_q if is_self else (mask_q, mask_kv)
    if c.mask == "arbitrary":
        call["attention_mask"] = arguments["attention_mask"] = random(c.b, 1, c.sq, c.skv) > 0
    if c.bias and "alibi" in c.bias:
        call["core_attention_bias_type"], slopes = "alibi", slopes_of(c.h).to(device)
        if c.bias != "alibi":
            shape = (c.h,) if c.bias == "alibi_h" else (c.b, c.h)
            call["alibi_slopes"] = slopes = torch.rand(shape, device=device)
        arguments["alibi_slopes"] = slopes
    elif c.bias:
        sizes = zip(c.bias, (c.b, c.h, c.sq, c.skv), strict=True)
        call["core_attention_bias_type"] = "post_scale_bias"
        arguments["bias"] = random(*(1 if axis == "1" else size for axis, size in sizes))
    if c.softmax != "vanilla":
        arguments["sinks"] = torch.randn(c.h, device=device) * (c.softmax == "learnable")

    core = te.DotProductAttention(
        *(c.h, (c.d, c.dv), c.groups, 0.0, qkv_format, c.mask, c.window),
        softcap=c.softcap,
        attention_type="self" if is_self else "cross",
        softmax_type=c.softmax,
        return_max_logit=c.max_logit,
    )

    def attend(q, k, v, bias=None, sinks=None, **_others):
        parameters = {"softmax_offset": sinks} if c.softmax == "learnable" else {}
        options = call | as_layers(layout, q, k, v) | {"core_attention_bias": bias}
        result = torch.func.functional_call(core, parameters, (), options)
        out = (result[0] if c.max_logit else result).unflatten(-1, (c.h, c.dv))
        return (out, result[1]) if c.max_logit else out

    grad_out = random(*tokens(c.sq, rows_q), c.h, c.dv)
    frozen = () if c.softmax == "learnable" else ("sinks",)
    results = evaluate(attend, arguments, grad_out, None, frozen)
    assert_acceptable(Reference(arguments, grad_out, None, frozen).compare(results))
    decision = core.last_decision
    assert set(ran) == {(decision.backend, "forward"), (decision.backward_backend, "backward")}
    if device == "cuda" and c.d <= 256:
        assert "unfused" not in (decision.backend, decision.backward_backend)
