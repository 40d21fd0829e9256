"""A transformer layer written out from a checkpoint's keys, for one unpadded sequence, in fp64."""

import math

import torch

from attn_dispatch.testing.accuracy import textbook

ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "qgelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "relu": lambda x: x.clamp(min=0),
    "srelu": lambda x: x.clamp(min=0) ** 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
}
GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
GATES = {name: ACTIVATIONS[function] for name, function in GATED.items()}
GATES["glu"] = lambda x: 1 / (1 + torch.exp(-x))


def rotated(x, angles, interleaved):
    """x is [s, h, d]. Each pair of columns is a complex number, multiplied by exp(i angle)."""
    dim, out = angles.size(-1), x.clone()
    real, imaginary = (
        (slice(0, dim, 2), slice(1, dim, 2))
        if interleaved
        else (slice(0, dim // 2), slice(dim // 2, dim))
    )
    turn = torch.exp(1j * angles[: len(x), 0, :, real].double())
    product = torch.complex(x[..., real], x[..., imaginary]) * turn
    out[..., real], out[..., imaginary] = product.real, product.imag
    return out


class ReferenceLayer:
    def __init__(self, weights, heads, **options):
        self.weights, self.heads, self.option = weights, heads, options.get
        self.groups = options.get("num_gqa_groups", heads)

    def __call__(self, x, memory=None, angles=None, **attention):
        option = self.option
        post = option("apply_residual_connection_post_layernorm")
        name = (
            "self_attention.qkv" if option("output_layernorm") else "self_attention.layernorm_qkv"
        )
        normed = x if option("output_layernorm") else self.norm(x, f"{name}.layer_norm_")
        own = {"attn_mask_type": option("self_attn_mask_type", "causal"), **attention}
        own["window_size"] = option("window_size")
        qkv = self.project(normed, name, query=self.heads, key=self.groups, value=self.groups)
        update = self.attend("self_attention", *qkv, angles, **own)
        if option("parallel_attention_mlp"):
            return x + update + self.mlp(self.norm(x, "layernorm_mlp.layer_norm_"))
        x = (normed if post else x) + update

        if memory is not None:
            normed = self.norm(x, "inter_attention.layernorm_query.layer_norm_")
            cross = {"attn_mask_type": option("enc_dec_attn_mask_type", "no_mask"), **attention}
            cross["window_size"] = option("enc_dec_window_size")
            cross["bottom_right_diagonal"] = option("enc_dec_bottom_right_diagonal")
            q = self.project(normed, "inter_attention.layernorm_query", query=self.heads)
            kv = self.project(
                memory, "inter_attention.key_value", key=self.groups, value=self.groups
            )
            x = (normed if post else x) + self.attend("inter_attention", *q, *kv, angles, **cross)

        normed = self.norm(x, "layernorm_mlp.layer_norm_")
        x = (normed if post else x) + self.mlp(normed)
        return self.norm(x, "layernorm.") if option("output_layernorm") else x

    def linear(self, x, prefix):
        product = x @ self.weights[f"{prefix}weight"].T
        return product + self.weights[f"{prefix}bias"] if self.option("bias", True) else product

    def norm(self, x, prefix, kind=None):
        is_qk_norm, kind = kind is not None, kind or self.option("normalization", "LayerNorm")
        eps = 1e-6 if is_qk_norm else self.option("layernorm_epsilon", 1e-5)
        if kind == "L2Normalization":
            return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()
        x = x - x.mean(-1, keepdim=True) if kind == "LayerNorm" else x
        gamma = self.weights[f"{prefix}weight"]
        gamma = 1 + gamma if self.option("zero_centered_gamma") and not is_qk_norm else gamma
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gamma
        return x + self.weights[f"{prefix}bias"] if kind == "LayerNorm" else x

    def project(self, x, name, **counts):
        if not self.option("fuse_qkv_params"):
            parts = [self.linear(x, f"{name}.{part}_") for part in counts]
            return [y.view(len(x), n, -1) for y, n in zip(parts, counts.values(), strict=True)]
        groups = self.groups if self.option("qkv_weight_interleaved", True) else 1
        owners = [part for part, count in counts.items() for _ in range(count // groups)] * groups
        heads = self.linear(x, f"{name}.").view(len(x), len(owners), -1)
        return [heads[:, [owner == part for owner in owners]] for part in counts]

    def attend(self, name, q, k, v, angles, **attention):
        kind, before = self.option("qk_norm_type"), self.option("qk_norm_before_rope")

        def prepared(x, side):
            x = self.norm(x, f"{name}.{side}_norm.", kind) if kind and before else x
            x = x if angles is None else rotated(x, angles, self.option("rotary_pos_interleaved"))
            return self.norm(x, f"{name}.{side}_norm.", kind) if kind and not before else x

        if self.option("softmax_type") == "learnable":
            attention["sinks"] = self.weights[f"{name}.core_attention.softmax_offset"]
        if self.option("softmax_type") == "off-by-one":
            attention["sinks"] = q.new_zeros(self.heads)
        attention |= {option: self.option(option) for option in ("softcap", "softmax_scale")}
        out = textbook(q=prepared(q, "q")[None], k=prepared(k, "k")[None], v=v[None], **attention)
        return self.linear(out[0].flatten(1), f"{name}.proj.")

    def mlp(self, x):
        inner, name = self.linear(x, "layernorm_mlp.fc1_"), self.option("activation", "gelu")
        if name in GATES:
            half = inner.size(1) // 2
            inner = GATES[name](inner[:, :half]) * inner[:, half:]
        else:
            inner = ACTIVATIONS[name](inner)
        return self.linear(inner, "layernorm_mlp.fc2_")
