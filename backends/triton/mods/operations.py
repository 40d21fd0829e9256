"""How each operation of a `Program` is written in Triton."""

import math
from collections.abc import Sequence

import torch

from attn_dispatch.core.mods.program import Node

_PROPAGATE = "propagate_nan=tl.PropagateNan.ALL"
_ANY = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}"},
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}"},
    **{"gt": "{} > {}", "ge": "{} >= {}", "where": "tl.where({}, {}, {})"},
    **{"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}"},
    **dict.fromkeys(("maximum", "fmax"), "tl.maximum({}, {})"),
    **dict.fromkeys(("minimum", "fmin"), "tl.minimum({}, {})"),
    **{"bitwise_left_shift": "shift_left({}, {})", "bitwise_right_shift": "shift_right({}, {})"},
    **{name: name + "({}, {})" for name in ("floor_divide", "trunc_divide", "remainder", "fmod")},
    **{"sign": "sign({})", "signbit": "signbit({})"},
}
_OF_INTEGERS = {
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), "{}"),
    **{"neg": "negated({})", "abs": "magnitude({})"},
    **{"pow": "integer_power({}, {})", "bitwise_not": "{} ^ full([], -1, tl.int8).to({dtype})"},
}
_OF_BOOLS = {
    **_OF_INTEGERS,
    **dict.fromkeys(("add", "maximum", "fmax"), "{} | {}"),
    **dict.fromkeys(("mul", "minimum", "fmin"), "{} & {}"),
    **{"abs": "{}", "sign": "{}", "bitwise_not": "{} == 0"},
}
_OF_FLOATS = {
    "abs": "tl.abs({})",
    "neg": "{} * -1.0",  # Triton subtracts from 0, which loses the sign of a zero.
    "maximum": f"tl.maximum({{}}, {{}}, {_PROPAGATE})",
    "minimum": f"tl.minimum({{}}, {{}}, {_PROPAGATE})",
    "true_divide": "libdevice.div_rn({}, {})",
    "reciprocal": "libdevice.div_rn(full([], 1, {dtype}), {})",
    "sqrt": "libdevice.sqrt_rn({})",
    "round": "libdevice.rint({})",
}
_FAST = {
    "true_divide": "{} * (1 / {})",
    "reciprocal": "1 / {}",
    "tanh": "tanh({}, EXACT)",
    "exp": "tl.exp({})",
    "exp2": "tl.exp2({})",
}
"""These may be off in their last bits, or for tanh, by as much as a 16-bit score is."""
_HALVES = (torch.float16, torch.bfloat16)
_SCALINGS = ("mul", "floor_divide", "trunc_divide")


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{str(dtype).removeprefix('torch.')}"


def constant(value: float, dtype: torch.dtype) -> str:
    if repr(value) == "-0.0":
        return f"{constant(0.0, dtype)} * -1.0"
    literal = repr(value + 0) if math.isfinite(value) else f'float("{value}")'
    if dtype in _HALVES:
        return f"full([], {literal}, tl.float32).to({type_name(dtype)})"
    return f"full([], {literal}, {type_name(dtype)})"


def expression(node: Node, operands: Sequence[Node], names: Sequence[str], may_err: bool) -> str:
    """Return the code for an operation. `may_err` allows a faster, less exact form."""
    operation, dtype = node.operation, operands[-1].dtype
    if operation == "cast":
        return (
            f"{names[0]} != 0" if node.dtype == torch.bool else _cast(names[0], dtype, node.dtype)
        )
    if dtype in _HALVES and operation != "where":
        wide = [x._replace(dtype=torch.float32) for x in operands]
        text = expression(node, wide, [f"{name}.to(tl.float32)" for name in names], may_err)
        return f"({text}).to({type_name(node.dtype)})"
    if not dtype.is_floating_point:
        if (shift := _power_of_two(operands[-1])) and operation in ("floor_divide", "remainder"):
            return (
                f"{names[0]} >> {shift}"
                if operation != "remainder"
                else f"{names[0]} & {2**shift - 1}"
            )
        if (operand := _negated_operand(operation, operands)) is not None:
            return f"negated({names[operand]})"
        templates = _ANY | (_OF_BOOLS if dtype == torch.bool else _OF_INTEGERS)
    else:
        templates = _ANY | _OF_FLOATS | (_FAST if may_err and dtype == torch.float32 else {})
    in_library = f"libdevice.{operation}({', '.join('{}' for _ in names)})"
    return templates.get(operation, in_library).format(*names, dtype=type_name(dtype))


def _cast(name: str, source: torch.dtype, target: torch.dtype) -> str:
    """Triton converts the 16-bit floats only to and from fp32."""
    by_way = ".to(tl.float32)" if source in _HALVES or target in _HALVES else ""
    return f"{name}{by_way}.to({type_name(target)})"


def _negated_operand(operation: str, operands: Sequence[Node]) -> int | None:
    """Return the number of the operand that an operation on integers only negates, if it does."""
    constants = [x.detail if x.operation == "constant" else None for x in operands]
    if (operation, constants[0]) in (("sub", 0), ("mul", -1)):
        return 1
    return 0 if operation in _SCALINGS and constants[1] == -1 else None


def _power_of_two(node: Node) -> int:
    """Return the exponent of a constant that is such a power, or else 0."""
    is_power = node.operation == "constant" and node.detail > 0 and node.detail.bit_count() == 1
    return node.detail.bit_length() - 1 if is_power else 0
