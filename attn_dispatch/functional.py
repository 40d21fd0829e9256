"""`attention()`: normalize the request, find its plan, and run that."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from attn_dispatch.block_mask import BlockMask, mods_of
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.core.plain import is_wrapper
from attn_dispatch.core.request import Request
from attn_dispatch.core.tensors import is_dtensor
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import may_have_tangents
from attn_dispatch.core.tracing import flop_counters, is_traced, outside_graphs
from attn_dispatch.dispatch.jagged import attend_jagged, is_jagged
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.dispatch.plan import plan_for
from attn_dispatch.dispatch.transforms import is_transformed
from attn_dispatch.ops.flops import run_counted
from attn_dispatch.ops.traced_call import run_as_op
from attn_dispatch.ops.transformed import attend_transformed
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.reporting import latest_decision
from attn_dispatch.selection.scope import ScopeMemory


@outside_graphs
def last_decision() -> Decision | None:
    """Return the decision behind this thread's latest `attention()` call."""
    return latest_decision()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    qkv_format: str = "bshd",
    attn_mask_type: str = "no_mask",
    window_size: Sequence[int] | None = None,
    bottom_right_diagonal: bool | None = None,
    attention_mask: Tensor | Sequence[Tensor] | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_kv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_kv_padded: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | Sequence[str] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_mask: BlockMask | None = None,
    batch_invariant: bool | None = None,
    seqlens_prefix: Tensor | None = None,
) -> Any:
    """Scaled dot-product attention on the fastest backend that can serve the call.

    Args:
        q, k, v: In `qkv_format`: bshd, sbhd, bhsd, or thd for packed tokens. k and v may have
            fewer heads than q, and v another head size. They may be DTensors or jagged tensors.
        attn_mask_type: no_mask, causal (top left), causal_bottom_right, one of those three with
            padding (padding, padding_causal, padding_causal_bottom_right), or arbitrary.
        window_size: (left, right) keys visible around the diagonal; -1 leaves a side open.
        bottom_right_diagonal: Aligns windows and ALiBi for the types that are not causal.
        attention_mask: Boolean, True means hidden: a padding mask, a (query, key) pair of them,
            or a mask that broadcasts to [b, h, sq, skv].
        seqlens_q, seqlens_kv: [b], the valid tokens of right-padded sequences.
        cu_seqlens_q, cu_seqlens_kv: [b + 1], running sums of the lengths. thd needs them.
        cu_seqlens_q_padded, cu_seqlens_kv_padded: [b + 1], storage starts, for thd with gaps.
        max_seqlen_q, max_seqlen_kv: Upper bounds on the lengths. They spare thd a device sync.
        bias: Added to the scaled scores. Broadcasts to [b, h, sq, skv].
        alibi_slopes: [h] or [b, h].
        softcap: Scores become `softcap * tanh(scores / softcap)`, before bias and ALiBi.
        sinks: [h], logits that join each softmax's denominator.
        softmax_scale: Defaults to 1 / sqrt(head size of q).
        dropout_p: The probability of dropping an attention weight.
        deterministic: Use only bitwise reproducible kernels. None follows the environment.
        page_table: [b, pages per sequence]. k and v are then [pages, page size, h_kv, d].
        q_descale, k_descale, v_descale: Factors of FP8 tensors, a scalar or one per KV head.
        backend: A backend, a family, or a list in order of preference. It runs or raises.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns a new score. It comes after the
            scale and the softcap, and before bias and ALiBi. Tensors that it reads get gradients.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` returns True where the key is visible.
        block_mask: A mask whose hidden blocks were found beforehand, for all layers to share.
        batch_invariant: Give each query's output and LSE the same bits in any batch, padding,
            packing or paging, and in training, prefill and decoding. None follows the environment.
        seqlens_prefix: [b], with `page_table`: how many leading keys each sequence shares with
            others, which a kernel may then read once. It is a hint, so a wrong one costs only time.

    Returns:
        The output in q's format; or a tuple of it, the log-sum-exp ([b, h, sq] or [h, t]) if
        `return_lse`, and the largest score per head if `return_max_logit`.

    Raises:
        ValueError, TypeError: An argument is malformed.
        NotImplementedError: A mod uses an operation that no kernel can take.
        NoBackendError: The call is valid, but no backend that is allowed can serve it.
    """
    mods = mods_of(q, score_mod, mask_mod, block_mask)
    # They go by position, in the order of the fields, as keywords would slow down every call.
    request = Request(
        q, k, v, bias, sinks, alibi_slopes, attention_mask,
        seqlens_q, seqlens_kv, cu_seqlens_q, cu_seqlens_kv,
        cu_seqlens_q_padded, cu_seqlens_kv_padded, page_table,
        q_descale, k_descale, v_descale, max_seqlen_q, max_seqlen_kv,
        qkv_format, attn_mask_type, window_size, bottom_right_diagonal,
        softcap, softmax_scale, dropout_p, deterministic, return_lse, return_max_logit, backend,
        mods, batch_invariant, seqlens_prefix,
    )  # fmt: skip
    return attend(request)


def request_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_mask: BlockMask | None = None,
    **options: Any,
) -> Request:
    """Return the request of `attention()`'s arguments, for a caller that has them by name."""
    return Request(q, k, v, mods=mods_of(q, score_mod, mask_mod, block_mask), **options)


def attend(request: Request, caller: ScopeMemory | None = None) -> Any:
    """Do the work of `attention()`. A module passes the memory of its overrides and decision."""
    is_subclass = type(request.q) is not Tensor
    if is_subclass and is_jagged(request.q):
        return attend_jagged(request, partial(attend, caller=caller))
    if is_subclass and is_dtensor(request.q):
        from attn_dispatch.dispatch.sharded import attend_sharded  # slow to import

        return attend_sharded(request, partial(attend, caller=caller))
    request = normalize(request)
    if (private.is_in_func_transform() or may_have_tangents()) and is_transformed(request):
        return requested_results(request, *attend_transformed(request, caller))
    if is_traced() or (is_subclass and is_wrapper(request.q)):
        return requested_results(request, *run_as_op(request, caller))
    return _run_eagerly(request, caller)


@outside_graphs
def _run_eagerly(request: Request, caller: ScopeMemory | None) -> Any:
    if caller is None or caller.has_no_scope():
        plan, inputs = plan_for(request, caller)
    else:
        with caller.recall():
            plan, inputs = plan_for(request, caller)
    inputs = plan.form.seeded(inputs)
    if private.dispatch_mode_count() and flop_counters():
        results = run_counted(plan, inputs, request)
    else:
        results = plan.run(inputs)
    if request.return_lse or request.return_max_logit:
        return requested_results(request, *results)
    return results[0]


def requested_results(request: Request, out: Tensor, lse: Tensor, max_logit: Any) -> Any:
    """Return the output alone, or in a tuple with what else was asked for."""
    if not (request.return_lse or request.return_max_logit):
        return out
    results = [out]
    if request.return_lse:
        results.append(lse.squeeze(0) if request.qkv_format == "thd" else lse)
    if request.return_max_logit:
        results.append(max_logit)
    return tuple(results)
