"""The `attn-dispatch explain` command."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from attn_dispatch.cli import common
from attn_dispatch.cli.common import call_option
from attn_dispatch.core.fp8 import E4M3
from attn_dispatch.core.mask import MASK_TYPES
from attn_dispatch.core.params import CP_COMM_TYPES, AttentionParams
from attn_dispatch.selection.decision import Decision, NoBackendError
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import current_settings


def explain(
    gpu: common.Gpu = None,
    backend: Annotated[str | None, typer.Option(help="Force a backend or a comma list.")] = None,
    as_json: common.Json = False,
    dtype: common.Dtype = "bf16",
    qkv_format: Annotated[str, call_option("bshd, sbhd, bhsd or thd.", "--format")] = "bshd",
    batch: common.Batch = 4,
    seqlen: Annotated[int, call_option("Queries per sequence.", "--seqlen", "-s")] = 4096,
    seqlen_kv: common.SeqlenKv = None,
    heads: common.Heads = 32,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = 128,
    head_dim_v: common.HeadDimV = None,
    mask: Annotated[str, call_option(", ".join(MASK_TYPES))] = "causal",
    window: Annotated[tuple[int, int] | None, call_option("LEFT RIGHT; -1 is open.")] = None,
    top_left: Annotated[bool, call_option("Align a window top left.", "--top-left")] = False,
    padding_mask: Annotated[bool, call_option("Pad by a mask tensor.", "--padding-mask")] = False,
    gaps: Annotated[bool, call_option("thd with gaps between sequences.", "--gaps")] = False,
    own_key_lengths: Annotated[
        bool, call_option("Keys come with a lengths tensor of their own.", "--own-key-lengths")
    ] = False,
    paged: Annotated[bool, call_option("Keys and values in pages.", "--paged")] = False,
    shared_prefix: Annotated[
        bool, call_option("Paged sequences share leading keys.", "--shared-prefix")
    ] = False,
    fp8_cache: Annotated[bool, call_option("Keys and values in e4m3.", "--fp8-cache")] = False,
    bias: Annotated[bool, call_option("With a trained bias.", "--bias")] = False,
    alibi: common.Alibi = False,
    sinks: common.Sinks = False,
    softcap: common.Softcap = None,
    dropout: common.Dropout = 0.0,
    lse: Annotated[bool, call_option("Return the LSE.", "--lse")] = False,
    max_logit: Annotated[bool, call_option("Return the largest logits.", "--max-logit")] = False,
    deterministic: Annotated[bool, call_option("Bitwise reproducible.", "--deterministic")] = False,
    batch_invariant: Annotated[
        bool, call_option("The same bits in any batch.", "--batch-invariant")
    ] = False,
    inference: common.Inference = False,
    cp_size: Annotated[int, call_option("Ranks that share each sequence.")] = 1,
    cp_comm_type: Annotated[str, call_option(", ".join(CP_COMM_TYPES))] = "p2p",
    cp_size_a2a: Annotated[int, call_option("With a2a+p2p: ranks that exchange heads.")] = 1,
) -> None:
    """Describe a call; see which backend gets it, and why each other one does not."""
    with common.usage_errors():
        if gaps and qkv_format != "thd":
            raise ValueError("--gaps needs --format thd")
        if shared_prefix and not paged:
            raise ValueError("--shared-prefix needs --paged")
        if cp_comm_type != "p2p" and cp_size == 1:
            raise ValueError("--cp-comm-type needs --cp-size")
        if cp_size_a2a != 1 and cp_comm_type != "a2a+p2p":
            raise ValueError("--cp-size-a2a needs --cp-comm-type a2a+p2p")
        sizes: dict[str, Any] = {
            "max_seqlen_kv": seqlen_kv,
            "num_gqa_groups": kv_heads,
            "head_dim_v": head_dim_v,
            "kv_dtype": E4M3 if fp8_cache else None,
        }
        params = AttentionParams(
            qkv_dtype=common.parse_dtype(dtype),
            qkv_format=qkv_format,
            batch_size=batch,
            num_heads=heads,
            max_seqlen_q=seqlen,
            head_dim_qk=head_dim,
            attn_mask_type=mask,
            window_size=window,
            bottom_right_diagonal=False if top_left else None,
            mask_tensor="padding" if padding_mask else None,
            has_seqlens=own_key_lengths,
            same_seqlens=False if own_key_lengths else None,
            pad_between_seqs=gaps,
            is_paged=paged,
            has_shared_prefix=shared_prefix,
            core_attention_bias_type="post_scale_bias" if bias else "no_bias",
            core_attention_bias_requires_grad=bias,
            alibi_slopes_shape=(heads,) if alibi else None,
            softcap=softcap,
            softmax_type="learnable" if sinks else "vanilla",
            attention_dropout=dropout,
            is_training=not inference,
            deterministic=deterministic or None,
            batch_invariant=batch_invariant or None,
            return_lse=lse,
            return_max_logit=max_logit,
            cp_size=cp_size,
            cp_comm_type=cp_comm_type,
            cp_size_a2a=cp_size_a2a,
            **sizes,
        )
        try:
            decision = decide(params, common.platform_for(gpu), current_settings(), backend)
        except NoBackendError as error:
            decision = error.decision
    if inference:
        decision = replace(decision, backward_backend=None)

    if as_json:
        common.print_json({**_record(decision), "params": asdict(params)})
    else:
        _print(decision)
    if decision.backend is None:
        raise typer.Exit(common.FAILED)


def _record(decision: Decision) -> dict[str, Any]:
    return {
        "backend": decision.backend,
        "backward_backend": decision.backward_backend,
        "why": decision.why,
        "decided_by": decision.decided_by,
        "context_parallel": decision.context_parallel,
        "available": decision.available,
        "rejected": {
            name: [
                {"field": r.field, "asked": r.asked, "supported": r.supported, "message": str(r)}
                for r in reasons
            ]
            for name, reasons in decision.rejected.items()
        },
        "platform": common.platform_record(decision.platform),
    }


def _print(decision: Decision) -> None:
    table = common.new_table("", "backend", "verdict", "reasons")
    passes = {"forward": decision.backend, "backward": decision.backward_backend}
    for name in decision.available:
        chosen = " and ".join(which for which, backend in passes.items() if backend == name)
        verdict = f"runs {chosen}" if chosen else "available"
        table.add_row(name, verdict, style="green" if chosen else None)
    for name, reasons in decision.rejected.items():
        # Batch invariance rejects a backend only for the forward pass.
        runs = name == decision.backward_backend
        verdict, style = ("runs backward", "green") if runs else ("rejected", None)
        table.add_row(name, verdict, "\n".join(map(str, reasons)), style=style)
    source = f"\nDecided by: {decision.decided_by}" if decision.backend else ""
    common.console().print(decision.summary() + source, table)
