"""The order in which a persistent kernel's programs take their tiles."""

from attn_dispatch.backends.hopper.tiles import TRY
from attn_dispatch.backends.triton.device.schedule import program_count
from attn_dispatch.backends.triton.tiles import cores
from attn_dispatch.core.call import Call
from attn_dispatch.core.mask import OPEN


def forward_order(call: Call, block: int) -> tuple[int, int, bool]:
    params, heads = call.params, call.q.size(2)
    count = program_count(
        call.q.size(1), params.batch_size, heads, block, call.starts_q is not None
    )
    total = (call.k.numel() + call.v.numel()) * 2
    bundles = -(-total // TRY.get("l2", 2**24))
    is_even = params.band.left == OPEN and params.band.right == OPEN
    is_known = not params.is_ragged and call.hidden is None and call.alibi_slopes is None
    is_dynamic = count > cores(call.q.device) and not (is_known and count < 8 * 132)
    return count, -(-count // bundles), TRY.get("dynamic", is_dynamic)


def backward_order(call: Call, block: int) -> tuple[int, int, int]:
    params, heads = call.params, call.q.size(2)
    group = heads // call.k.size(2)
    tiles = program_count(call.k.size(1), params.batch_size, 1, block, call.starts_kv is not None)
    enough = 4 * cores(call.q.device)
    per_head = call.queries.max_length * (6 * call.q.size(3) + 2 * call.v.size(3))
    fitting = (
        n
        for n in range(group, 0, -1)
        if group % n == 0 and tiles * heads // n >= enough and n * per_head <= 2**24
    )
    per_tile = min(TRY.get("per_tile") or next(fitting, 1), group)
    count = tiles * heads // per_tile
    total = call.q.numel() // call.q.size(3) * (6 * call.q.size(3) + 2 * call.v.size(3))
    return per_tile, count, -(-count // -(-total // TRY.get("l2b", 2**26)))
