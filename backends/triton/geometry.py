"""The arguments that every attention kernel takes about a call's sizes and band."""

from typing import Any

from attn_dispatch.core.call import Call

# Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16. These must not count.
UNSPECIALIZED = ("rows_q", "rows_kv", "sequences", "heads", "left", "right", "bottom_right")


def geometry(call: Call) -> dict[str, Any]:
    params = call.params
    rows_q, rows_kv = call.q.size(1), call.k.size(1)
    unbounded = rows_q + rows_kv
    left, right = params.band.reach(unbounded)
    return {
        "starts_q": call.starts_q,
        "used_q": call.used_q,
        "starts_kv": call.starts_kv,
        "used_kv": call.used_kv,
        "rows_q": rows_q,
        "rows_kv": rows_kv,
        "sequences": params.batch_size,
        "heads": params.num_heads,
        "left": min(left, unbounded),
        "right": min(right, unbounded),
        "bottom_right": int(params.band.bottom_right),
        "scale": call.scale,
        "GROUP": params.num_heads // params.num_gqa_groups,
        "DIM_QK": call.q.size(3),
        "DIM_V": call.v.size(3),
    }
