"""How a head's columns are cut up, as Gluon's tensors have sizes that are powers of two.

TMA loads a head in boxes, and fills the columns beyond its size with zeros. The tensor cores take
it in parts: a head of 80 is one of 64 and one of 16, so it costs no more work than it has to.
"""

import triton


@triton.constexpr_function
def box_width(dim: int) -> int:
    """Return the columns of one box. The narrowest has the 128 bytes that a swizzle spans."""
    return 64 if dim <= 64 or 128 < dim <= 192 else 1 << (dim - 1).bit_length()


@triton.constexpr_function
def box_count(dim: int) -> int:
    return -(-dim // box_width(dim))


@triton.constexpr_function
def padded_width(dim: int) -> int:
    """Return the columns of all parts. A box has two at most, as narrow products are slow."""
    whole, rest = dim - dim % box_width(dim), -(-(dim % box_width(dim)) // 16) * 16
    rest = max(rest, 32 - whole)  # Each of two warpgroups needs a share of dQ.
    while rest.bit_count() > 2:
        rest += rest & -rest
    return whole + rest


@triton.constexpr_function
def part_width(dim: int, part: int) -> int:
    left = padded_width(dim)
    for _ in range(part):
        left -= min(box_width(dim), 1 << left.bit_length() >> 1)
    return min(box_width(dim), 1 << left.bit_length() >> 1)


@triton.constexpr_function
def part_start(dim: int, part: int) -> int:
    start = 0
    for earlier in range(part):
        start += part_width(dim, earlier)
    return start


@triton.constexpr_function
def part_count(dim: int) -> int:
    return padded_width(dim) // box_width(dim) + (padded_width(dim) % box_width(dim)).bit_count()


@triton.constexpr_function
def dq_block_width(dim: int, rank: int) -> int:
    """Return the columns of dQ that one of two warpgroups computes: a part each, or half of one."""
    return part_width(dim, rank) if part_count(dim) == 2 else padded_width(dim) // 2
