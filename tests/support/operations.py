"""One expression for each operation that a mod may use, and random programs made of them."""

import random

import torch
import torch.nn.functional as F

NAMES = {"torch": torch, "F": F, "inf": torch.inf}
"""Beside these, an expression has a mod's arguments as s, b, h, i and j, and `tensors()`."""

_ANYWHERE = """abs neg sign exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sigmoid
    relu floor ceil round trunc frac square reciprocal deg2rad nan_to_num positive"""
_OF_POSITIVE = "log log2 log10 log1p sqrt rsqrt"
_WITHIN_ONE = "asin acos atanh erfinv"
_ACTIVATIONS = """silu gelu softplus elu selu celu leaky_relu relu6 hardtanh hardswish hardsigmoid
    mish logsigmoid softsign tanhshrink"""
_BINARY = "add sub mul div maximum minimum fmax fmin atan2 hypot copysign fmod remainder logaddexp"
_COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"

EXPRESSIONS = (
    *(f"torch.{name}(s)" for name in _ANYWHERE.split()),
    *(f"torch.{name}(s.abs() + 0.5)" for name in _OF_POSITIVE.split()),
    # Near 0, PyTorch's formula for the derivative of sinc cancels, and gives no reference.
    "torch.sinc(s + s.sign() / 2)",
    *(f"torch.{name}(s / 9)" for name in _WITHIN_ONE.split()),
    *(f"F.{name}(s)" for name in _ACTIVATIONS.split()),
    *(f"torch.{name}(s, row[j])" for name in _BINARY.split()),
    *(f"s * torch.{name}(i - 5, j - 7)" for name in _COMPARISONS.split()),
    *(
        f"s + ((i - 9) {sign} (2 * j - 15))"
        for sign in ("+", "-", "*", "/", "//", "%", "&", "|", "^")
    ),
    *(f"s + ((i - j) {sign} {n})" for sign in ("//", "%") for n in (1, 4, 7, -4)),
    *(f"s + (i - j).div({n}, rounding_mode='{x}')" for x in ("floor", "trunc") for n in (3, 2.5)),
    *("s + ((i - 8) << j % 9)", "s + ((i - 8) * 99 >> 3 * j)", "s + (1 << i % 9)", "s + ~(i - j)"),
    *(
        f"s + torch.{name}(torch.{name}(i - 9, {negated}), h - 5)"
        for name in ("maximum", "minimum")
        for negated in ("-j", "j // -1", "(-j.long()).int()", "torch.zeros_like(j) - j")
    ),
    *("s + torch.fmod(i - j, 5)", "s + (i - 4) ** 3", "s + (-1) ** j", "s + 2 ** (i % 9)"),
    *(
        "s ** 2",
        "s ** 3",
        "s.abs() ** 0.7",
        "1.5 ** s",
        "s.abs() ** row[j]",
        "s + s.detach() // 0.75",
        "s % 1.5",
    ),
    *("s.clamp(-1, 0.5)", "s.clamp(min=row[j])", "s.clamp_max(0.25)", "s + (i - j).clamp(-2.5, 3)"),
    *("torch.acosh(s.abs() + 1.5)", "torch.lerp(s, row[j], 0.3)", "torch.addcmul(s, s, row[i])"),
    *("s + torch.lgamma(i + 1.5)", "torch.xlogy(s, j + 1)", "torch.logit(s / 20 + 0.5)"),
    *("torch.add(s, row[j], alpha=3)", "2 - s", "2 / s", "s + torch.exp2(-(h + 1) * 8.0 / 4) * i"),
    *("torch.where(i >= j, s, -inf)", "s.masked_fill(i < j, -3.0)", "s.where(flags[i], 2 * s)"),
    *(
        "s * ((i > 3) + (j > 3))",
        "s * ((i > 3) * (j > 3))",
        "s * ~flags[j]",
        "s * (flags[i] > flags[j])",
    ),
    *(
        "s * torch.isnan(s.log())",
        "s * torch.isinf(1 / (i - j))",
        "s * torch.isfinite(1 / (i - j))",
    ),
    *("s * torch.signbit((i - j) * -0.0)", "s * torch.logical_not(i - j)", "s * (i - j).sign()"),
    *("s + (s * 3).int()", "s + (i * 40).to(torch.uint8)", "s + (i * 40).to(torch.int8).abs()"),
    *("s.half()", "s.double().exp()", "s + (row[j].half() * row[i].half())", "s * (i - j).bool()"),
    *("s + (i.long() * 2**40 + j < 5 * 2**40 + 7)", "s + (i.long() * -(2**61) // 2**60 > -3)"),
    *(
        "s * (times[i] - times[j] > 0.25)",
        "s * (times[j] > 1700000001.1)",
        "s + (i / 10 * 10).floor()",
    ),
    *(
        "s + table[h, i - j]",
        "s + table[h][j]",
        "s + row[ids[j]]",
        "s + table[0, -1]",
        "s * scalar",
    ),
    *(
        "s + small[j] + halves[i]",
        "row[j]",
        "0.5",
        "i - j",
        "s + b",
        "s.new_ones(()) + torch.zeros_like(s)",
    ),
)


def tensors(device="cpu", length=96, heads=6):
    generator = torch.Generator().manual_seed(0)
    found = {
        "row": torch.randn(2 * length, generator=generator)[::2],
        "table": torch.randn(length, heads, generator=generator).T,
        "scalar": torch.tensor(0.75),
        "halves": torch.randn(length, generator=generator).half(),
        "flags": torch.randn(length, generator=generator) > 0,
        "ids": torch.randint(-length, length, (length,), generator=generator),
        "small": torch.randint(-99, 99, (length,), generator=generator).to(torch.int8),
        "times": 1.7e9 + torch.arange(length, dtype=torch.float64) / 7,
    }
    return {name: x.to(device) for name, x in found.items()}


def as_function(expression, parameters="s, b, h, i, j", **captured):
    return eval(f"lambda {parameters}: {expression}", NAMES | captured)


_GRAMMAR = {
    # Each float stays small and smooth, so that the accuracy rule applies.
    "f": (
        "row[{i} % n]", "table[h, ({i}).clamp(-9, 9)]", "table[{i} % 2, {i} % n]", "scalar", "s",
        "({f} + {f})", "({f} - 0.5 * {f})", "({f} * torch.sigmoid({f}))", "torch.tanh({f})",
        "torch.where({c}, {f}, {f})", "torch.sin({f})", "F.softplus({f})", "({i}).float().cos()",
        "({f} / (1 + {f}.square()))", "torch.log1p({f}.square())", "F.gelu({f})", "({f} * {c})",
        "torch.exp(-({i}).abs() / 8)", "torch.maximum(row[j], row[i])", "torch.atan({f})",
    ),
    "i": (
        "i", "j", "(i - j)", "(b + h)", "ids[j]", "({i} + {i})", "({i} - 3)", "({i} // 5)",
        "({i} // 16)", "({i} % 7)", "({i}).abs()", "({i} ^ {i})", "torch.minimum({i}, {i})",
        "torch.where({c}, {i}, {i})", "(2 * {i})", "(-{i})", "({i} >> 1)", "ids[{i} % n]",
    ),
    "c": (
        "(i >= j)", "flags[j]", "(i // 32 != j // 32)", "((i - j).abs() < 20)", "(h % 2 == b % 2)",
        "({i} < {i})", "({i} != {i})", "({c} & {c})", "({c} | {c})", "(~{c})", "({c} ^ {c})",
        "({i} % 3 != 0)", "flags[{i} % n]",
    ),
}  # fmt: skip
_LEAVES = 5


def random_expression(rng: random.Random, kind, depth=3):
    """Draw a float (f), an integer (i) or a condition (c). It may use the tables' length, n."""
    text = rng.choice(_GRAMMAR[kind][: None if depth > 0 else _LEAVES])
    while "{" in text:
        at = text.index("{")
        text = text[:at] + random_expression(rng, text[at + 1], depth - 1) + text[at + 3 :]
    return text
