"""`context_parallel_attention()`: check, describe and select as one device would, then run."""

from contextlib import nullcontext
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.layout import from_rows, to_rows
from attn_dispatch.core.pieces import Rule
from attn_dispatch.core.plain import plain_request
from attn_dispatch.core.request import Request, draw_seed, trained_in
from attn_dispatch.core.torch_compat.transforms import may_be_transformed
from attn_dispatch.core.tracing import always_recomputed, is_traced, outside_graphs
from attn_dispatch.dispatch.autograd import Results, run
from attn_dispatch.dispatch.describe import describe
from attn_dispatch.dispatch.form import Form
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.dispatch.plan import plan_for_inputs
from attn_dispatch.dispatch.select import select
from attn_dispatch.dispatch.transforms import is_transformed
from attn_dispatch.functional import attend, attention, request_of, requested_results
from attn_dispatch.parallel import blockwise, heads
from attn_dispatch.parallel.agreement import agreement
from attn_dispatch.parallel.group import ContextGroup, CPGroup, as_context_group
from attn_dispatch.parallel.keys import Gather, Ring
from attn_dispatch.parallel.lengths import Side, as_whole
from attn_dispatch.parallel.randomness import own_generator
from attn_dispatch.parallel.schedule import Job, order_of
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.scope import ScopeMemory
from attn_dispatch.selection.settings import Settings, current_settings

_ARGUMENTS = signature(attention).parameters.keys()


@outside_graphs
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cp_group: CPGroup | None,
    cp_comm_type: str = "p2p",
    **options: Any,
) -> Any:
    """Run `attention()` over sequences that the ranks of `cp_group` share. All must call it.

    Args:
        q, k, v: This rank's tokens. Of 2N equal chunks of each sequence, rank r holds r and
            2N - 1 - r. `Sharding` makes them.
        cp_group: A process group or a 1-D `DeviceMesh`. For a2a+p2p, [a2a group, p2p group], or
            a mesh with the axes (p2p, a2a). None stands for a single rank.
        cp_comm_type: p2p, all_gather, a2a or a2a+p2p.
        options: Those of `attention()`. They describe whole sequences, and are the same on all
            ranks.

    Returns:
        As `attention()`, for this rank's tokens. `max_logit` is over all ranks.
    """
    if unknown := options.keys() - _ARGUMENTS:
        raise TypeError(f"context_parallel_attention has no argument {min(unknown)!r}")
    return attend_across(request_of(q, k, v, **options), as_context_group(cp_group, cp_comm_type))


def attend_across(
    request: Request, group: ContextGroup | None, caller: ScopeMemory | None = None
) -> Any:
    return attend(request, caller) if group is None else attend_in_shards(request, group, caller)


@outside_graphs
def attend_in_shards(request: Request, group: ContextGroup, caller: ScopeMemory | None) -> Any:
    with always_recomputed():  # a policy could not tell our cached steps from the others
        if is_traced():
            raise NotImplementedError("context parallelism cannot be exported or traced")
        if may_be_transformed() and is_transformed(request):
            raise NotImplementedError("context parallelism has no torch.func or forward mode")
        settings = current_settings()
        with agreement(group, request._asdict()) if settings.check else nullcontext():
            call, sides = _describe(plain_request(normalize(request)), group, settings)
            with caller.recall() if caller else nullcontext():
                decision = select(call, request.backend, settings, caller)

        call = call._replace(params=call.params.on_one_rank())
        _refuse_other_features(call, group)
        with own_generator(call.q.device, group.rank) if request.dropout_p else nullcontext():
            out, lse, max_logit = _over_heads(call, sides, group, decision)
        out = from_rows(out, request.qkv_format).contiguous()
        lse = lse.contiguous() if request.return_lse else lse  # A plan may have left it out.
        return requested_results(request, out, lse, max_logit)


def _describe(
    request: Request, group: ContextGroup, settings: Settings
) -> tuple[Call, tuple[Side, Side]]:
    """Return the call that one device would make, but with this rank's q, k and v."""
    whole, queries, keys = as_whole(request, group.size, read_anew=settings.check)
    call = describe(whole, trained_in(request), settings)
    cut_alike = (queries.used.sizes, queries.used.lengths) == (keys.used.sizes, keys.used.lengths)
    params = replace(
        call.params,
        same_seqlens=cut_alike and (call.padding_q is None or call.padding_q is call.padding_kv),
        context_parallel=True,
        cp_comm_type=group.comm_type,
        cp_size=group.size,
        cp_size_a2a=group.levels[0].size if group.comm_type == "a2a+p2p" else 1,
    )
    q, k, v = (to_rows(tensor, request.qkv_format) for tensor in request[:3])
    return call._replace(params=params, q=q, k=k, v=v), (queries, keys)


def _refuse_other_features(call: Call, group: ContextGroup) -> None:
    """Raise on every rank for a feature that `context_parallel.toml` has failed to turn down."""
    for peers, way in ((group.head_peers, heads), (group.key_peers, blockwise)):
        if peers is not None and (others := features_of(call) - way.FEATURES):
            raise NotImplementedError(
                f"cp_comm_type={group.comm_type!r} does not support {', '.join(sorted(others))}"
            )


def _over_heads(
    call: Call, sides: tuple[Side, Side], group: ContextGroup, decision: Decision
) -> Results:
    peers = group.head_peers
    if peers is None:
        return _over_keys(call, sides, group, decision)
    first = group.rank - peers.rank
    queries, keys = (
        order_of(side.stored, range(first, first + peers.size), call.q.device) for side in sides
    )
    out, lse, max_logit = _over_keys(
        heads.with_own_heads(call, peers, queries, keys), sides, group, decision
    )
    if call.params.return_lse:
        out, lse = heads.with_own_tokens(peers, queries, out, lse.mT.unsqueeze(3))
        lse = lse.squeeze(3).mT
    else:
        (out,) = heads.with_own_tokens(peers, queries, out)
    return out, lse, None if max_logit is None else peers.all_gather(max_logit)


def _over_keys(
    call: Call, sides: tuple[Side, Side], group: ContextGroup, decision: Decision
) -> Results:
    params, device, peers = call.params, call.q.device, group.key_peers
    form = Form(params, call.scale)
    if peers is None:
        call = call._replace(seed=draw_seed(device) if params.attention_dropout else None)
        return run(plan_for_inputs(decision, form, call.tensors), call.tensors)

    queries, keys = (
        (side.used if params.is_ragged else side.stored).merged(group.size // peers.size)
        for side in sides
    )
    job = Job(queries, keys, Rule.of(params), peers.rank, device)
    transport = Gather if group.comm_type == "all_gather" else Ring
    plan = blockwise.Blockwise(transport(peers, job), decision, form)
    # The blocks hold the lengths now, so those need not be saved.
    call = call._replace(starts_q=None, used_q=None, starts_kv=None, used_kv=None)
    if params.is_ragged and not params.is_packed:
        out, lse, max_logit = _as_packed(call, plan)
    else:
        out, lse, max_logit = run(plan, call.tensors)
    return out, lse, None if max_logit is None else peers.maximum(max_logit)


def _as_packed(call: Call, plan: blockwise.Blockwise) -> Results:
    q, k, v = (torch.flatten(tensor, 0, 1)[None] for tensor in (call.q, call.k, call.v))
    out, lse, max_logit = run(plan, call._replace(q=q, k=k, v=v).tensors)
    rows = call.q.shape[:2]
    if call.params.return_lse:
        lse = lse[0].unflatten(1, rows).transpose(0, 1)
    return out[0].unflatten(0, rows), lse, max_logit
