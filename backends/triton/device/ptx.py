"""This file holds all of the inline PTX. The interpreter runs the Triton code beside it instead."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
WORD_BITS = tl.constexpr(32)

_TANH = tl.constexpr("tanh.approx.f32 $0, $1;")
_MASK_BY_BIT = tl.constexpr(
    "{ .reg .b32 bit; .reg .pred clear; shr.b32 bit, $2, $3; and.b32 bit, bit, $4; "
    "setp.eq.b32 clear, bit, 0; selp.f32 $0, $1, 0fFF800000, clear; }"
)
_ZERO_IF_BELOW = tl.constexpr(
    "{ .reg .pred kept; setp.ge.s32 kept, $2, $3; selp.f32 $0, $1, 0f00000000, kept; }"
)
_ARRIVE, _SYNC = (
    tl.constexpr(f"bar.{action} $1, $2; mov.u32 $0, 0;") for action in ("arrive", "sync")
)
_LOAD_8, _LOAD_16, _LOAD_32, _LOAD_64 = (
    tl.constexpr(f"ld.global.nc.u{bits} $0, [$1];") for bits in (8, 16, 32, 64)
)
_EVEN_BYTES, _ODD_BYTES = (
    tl.constexpr(
        "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $1, 0, 0x3120; "
        f"mov.b32 {{even, odd}}, sorted; cvt.rn.f16x2.e4m3x2 $0, {half}; }}"
    )
    for half in ("even", "odd")
)


@triton.jit
def tanh_approx(x: tl.tensor) -> tl.tensor:
    """Return the hardware's approximate tanh. The interpreter cannot run this function."""
    return tl.inline_asm_elementwise(_TANH, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def mask_by_bit(scores: tl.tensor, words: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Set a score to -inf if bit `column % 32` of its word is set."""
    if INTERPRETED:
        scores = tl.where((words >> column % WORD_BITS) & 1 == 0, scores, float("-inf"))
    else:
        # On the tensor cores the shift is the same for all of a thread's columns, and the bit is a
        # constant. Left to LLVM, this takes more than twice the instructions.
        operands = [scores, words, column & 6, 1 << (column & (WORD_BITS - 7))]
        scores = tl.inline_asm_elementwise(
            _MASK_BY_BIT, "=f,f,r,r,r", operands, tl.float32, is_pure=True, pack=1
        )
    return scores


@triton.jit
def zero_if_below(values: tl.tensor, draws: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Set a value to 0 if its int32 draw is below the threshold."""
    if INTERPRETED:
        values = tl.where(draws >= threshold, values, 0.0)
    else:
        # Left to LLVM, this takes up to twice the instructions.
        values = tl.inline_asm_elementwise(
            _ZERO_IF_BELOW, "=f,f,r,r", [values, draws, threshold], tl.float32, is_pure=True, pack=1
        )
    return values


@triton.jit
def unpack_e4m3(pairs: tl.tensor, ODD: tl.constexpr) -> tl.tensor:
    """Convert the even or the odd FP8 byte of each int16 to fp16."""
    if INTERPRETED:
        values = (pairs >> (8 * ODD)).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        values = tl.inline_asm_elementwise(
            _ODD_BYTES if ODD else _EVEN_BYTES, "=r,r", [pairs], tl.float16, is_pure=True, pack=2
        )
    return values


@triton.jit
def named_barrier(number: tl.tensor, THREADS: tl.constexpr, WAITS: tl.constexpr) -> None:
    """Arrive at one of the 16 hardware barriers, and perhaps wait until `THREADS` threads have.

    The interpreter cannot run this function.
    """
    operands = [tl.cast(number, tl.int32), tl.cast(THREADS, tl.int32)]
    tl.inline_asm_elementwise(
        _SYNC if WAITS else _ARRIVE, "=r,r,n,~{memory}", operands, tl.int32, is_pure=False, pack=1
    )


@triton.jit
def pack_halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Put two 16-bit values into an int32, in a way that LLVM cannot take apart again."""
    if INTERPRETED:
        low, high = low.to(tl.uint16, bitcast=True), high.to(tl.int16, bitcast=True)
        word = high.to(tl.int32) << 16 | low.to(tl.int32)
    else:
        word = tl.inline_asm_elementwise(
            "mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, is_pure=True, pack=1
        )
    return word


@triton.jit
def unpack_halves(word: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if INTERPRETED:
        low, high = word.to(tl.int16), (word >> 16).to(tl.int16)
    else:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [word], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def unhoisted(value: tl.tensor) -> tl.tensor:
    """Return an int32 as it is, but keep LLVM from moving what follows from it out of a loop."""
    if not INTERPRETED:
        value = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [value], tl.int32, is_pure=False, pack=1
        )
    return value


@triton.jit
def tied_to(values: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return int32 values as they are, but have LLVM believe that they change with the step.

    Unlike `unhoisted` it is pure, so Triton may compute it in any layout.
    """
    if not INTERPRETED:
        operands = [values, step]
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", operands, tl.int32, True, 1)
    return values


@triton.jit
def negated(x: tl.tensor) -> tl.tensor:
    """Negate integers without PTX's `neg`.

    Where ptxas 12.8 to 13.3 fuses two maxima or minima into one instruction, it drops an operand's
    `neg`, and so gives max(a, b, c) for max(a, -b, c).
    """
    if INTERPRETED:
        result = -x
    elif x.dtype.primitive_bitwidth == 64:
        result = tl.inline_asm_elementwise("not.b64 $0, $1;", "=l,l", [x], x.dtype, True, 1) + 1
    else:
        wide = [x.to(tl.int32)]
        result = tl.inline_asm_elementwise("not.b32 $0, $1;", "=r,r", wide, tl.int32, True, 1) + 1
    return result.to(x.dtype)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """Return integers' absolute values. LLVM may write `tl.abs` as max(x, -x): see `negated`."""
    if INTERPRETED or x.dtype != tl.int32:
        result = tl.abs(x)
    else:
        result = tl.inline_asm_elementwise("abs.s32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
    return result


@triton.jit
def gather(data: tl.tensor, byte_offsets: tl.tensor) -> tl.tensor:
    """Load elements that no kernel is writing, in whatever layout their offsets have.

    `tl.load` would choose a layout of its own, and move a tile of scores there and back.
    """
    DTYPE: tl.constexpr = data.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    if INTERPRETED:
        values = tl.load(data + byte_offsets // ((BITS + 7) // 8))
    elif BITS <= 8:
        at = [data.to(tl.int64) + byte_offsets]
        values = tl.inline_asm_elementwise(_LOAD_8, "=h,l", at, tl.int16, True, 1).to(DTYPE)
    else:
        at = [data.to(tl.int64) + byte_offsets]
        if BITS == 16:
            bits = tl.inline_asm_elementwise(_LOAD_16, "=h,l", at, tl.int16, True, 1)
        elif BITS == 32:
            bits = tl.inline_asm_elementwise(_LOAD_32, "=r,l", at, tl.int32, True, 1)
        else:
            bits = tl.inline_asm_elementwise(_LOAD_64, "=l,l", at, tl.int64, True, 1)
        values = bits.to(DTYPE, bitcast=True)
    return values


@triton.jit
def let_next_kernel_start() -> None:
    """Let a kernel that was launched with `launch_pdl` start before this one has ended."""
    if not INTERPRETED:
        gdc_launch_dependents()


@triton.jit
def await_earlier_kernels() -> None:
    """Wait for their results, as a kernel must that was launched with `launch_pdl`."""
    if not INTERPRETED:
        gdc_wait()
