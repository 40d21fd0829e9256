"""Each shortcut names the features that it handles, and any other turns it off or is refused."""

from dataclasses import dataclass, fields
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from attn_dispatch import AttentionParams, NoBackendError, Platform, get_attention_backend
from attn_dispatch.backends.adapters import alignment
from attn_dispatch.core import features
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.fp8 import E4M3
from attn_dispatch.core.request import Request
from attn_dispatch.dispatch import compile_ahead, passes
from attn_dispatch.integrations.transformers import native
from attn_dispatch.parallel import blockwise, heads
from attn_dispatch.parallel.attention import _refuse_other_features
from attn_dispatch.testing.calls import call_of
from tests.support.adapters import adapter_on_cpu
from tests.support.helpers import HAS_GPU, assert_right, int32, packed, qkv

ROWS = 96
dense = partial(qkv, b=1, sq=ROWS, h=2, d=16, dtype=torch.float16)


def in_fp8(*descales):
    arguments = dense()
    arguments |= {name: arguments[name].to(E4M3) for name in "kv"}
    return arguments | dict.fromkeys(descales, torch.tensor(0.5))


def paged():
    pages = {name: x.view(-1, 16, 2, 16) for name, x in dense().items() if name != "q"}
    table = torch.randperm(ROWS // 16, dtype=torch.int32)[None]
    return dense() | pages | {"page_table": table, "seqlens_kv": int32([ROWS])}


USES = {
    "lengths": lambda: dense() | {"seqlens_q": int32([70]), "seqlens_kv": int32([70])},
    "packed": lambda: packed([20, 76], h=2, d=16, dtype=torch.float16),
    "paged": paged,
    "shared_prefix": lambda: paged() | {"seqlens_prefix": int32([32])},
    "padding_mask": lambda: dense() | {"attention_mask": torch.rand(1, ROWS) < 0.3},
    "arbitrary_mask": lambda: dense() | {"attention_mask": torch.rand(1, 1, ROWS, ROWS) < 0.3},
    "bias": lambda: dense() | {"bias": torch.randn(ROWS, ROWS)},
    "alibi": lambda: dense() | {"alibi_slopes": torch.rand(2)},
    "softcap": lambda: dense() | {"softcap": 2.0},
    "sinks": lambda: dense() | {"sinks": torch.randn(2)},
    "dropout": lambda: dense() | {"dropout_p": 0.25},
    "qk_descale": partial(in_fp8, "k_descale"),
    "v_descale": partial(in_fp8, "v_descale"),
    "deterministic": lambda: dense() | {"deterministic": True},
    "batch_invariant": lambda: dense() | {"batch_invariant": True},
    "lse": lambda: dense() | {"return_lse": True},
    "max_logit": lambda: dense() | {"return_max_logit": True},
    "score_mod": lambda: dense() | {"score_mod": lambda score, b, h, q, kv: score * (h + 1)},
    "mask_mod": lambda: dense() | {"mask_mod": lambda b, h, q, kv: q != kv},
}
"""A call for each feature. A new feature needs one, and then meets every shortcut below."""
IMPLIED = {"packed": {"lengths"}, "paged": {"lengths"}, "shared_prefix": {"lengths", "paged"}}
NEW = ("a_new_tensor", "a_new_option")
every_feature = pytest.mark.parametrize("feature", [*USES, *NEW])


class LongerCall(Call):
    _fields = (*Call._fields, "a_new_tensor")


@dataclass(frozen=True, kw_only=True)
class LongerParams(AttentionParams):
    a_new_option: bool = False


def call_with(feature, **more):
    """The `NEW` ones stand for a field that someone adds without a look at the shortcuts."""
    call = call_of(**USES.get(feature, dense)() | more)
    if feature == "a_new_tensor":
        return tuple.__new__(LongerCall, (*call, torch.ones(1)))
    if feature == "a_new_option":
        known = {field.name: getattr(call.params, field.name) for field in fields(call.params)}
        return call._replace(params=LongerParams(**known, a_new_option=True))
    return call


def test_every_feature_has_a_call_here():
    names = {*Call._fields, *(field.name for field in fields(AttentionParams))}
    known = {features._FEATURE_OF.get(name, name) for name in names - features._NOT_FEATURES}
    assert known == {*USES, "context_parallel"}
    assert names >= features._NOT_FEATURES | features._FEATURE_OF.keys()


@every_feature
def test_a_call_shows_its_feature(feature):
    implied = IMPLIED.get(feature, set())
    assert features_of(call_with(feature)) == {feature} | implied
    assert not features_of(call_of(**dense(), attn_mask_type="causal", window_size=(9, 0)))


@every_feature
@pytest.mark.parametrize("name", ["flash4", "cudnn_torch", "sdpa_torch"])
def test_a_vendor_leaves_out_the_lse_only_of_plain_calls(name, feature):
    """The plain pass is given a plain call, so it shows what it would drop of the other."""
    handled = alignment.FEATURES - {"lse"} - ({"deterministic"} if name == "sdpa_torch" else set())
    with adapter_on_cpu(name) as backend:
        lse = backend.prepare(call_with(feature)).forward(call_of(**dense())).lse
    assert (lse is None) == (feature in handled)


@every_feature
def test_the_cpu_kernel_prepares_only_plain_calls(feature):
    from attn_dispatch.backends.flash import flash_torch

    assert (flash_torch.prepare(call_with(feature)) is not None) == (feature in alignment.FEATURES)


@every_feature
def test_only_the_listed_features_are_replayed(feature):
    pytest.importorskip("triton")
    is_replayable = passes.prepare("triton", call_with(feature)).is_replayable
    assert is_replayable == (feature in passes.REPLAYED_FEATURES)


@every_feature
@pytest.mark.skipif(HAS_GPU, reason="its tensors are for the interpreter")
def test_the_alibi_horizon_is_right_with_what_it_lists_and_off_otherwise(feature):
    horizon = pytest.importorskip("attn_dispatch.backends.triton.prepass.horizon")
    from attn_dispatch.backends.triton.arguments import Arguments

    steep = {"alibi_slopes": torch.tensor([2.0, 1.0])}
    horizons = Arguments(call_with(feature, **steep)).horizons
    assert (horizons is not None) == (feature in horizon.FEATURES)
    if horizons is not None:
        assert horizons.min() < ROWS / 2
        assert_right("triton", USES[feature]() | steep, None)


@every_feature
@pytest.mark.parametrize("mode", ["p2p", "all_gather", "a2a", "a2a+p2p"])
def test_context_parallelism_refuses_what_it_does_not_list(mode, feature):
    call, handled = call_with(feature), (heads if mode == "a2a" else blockwise).FEATURES
    group = SimpleNamespace(
        comm_type=mode, head_peers="a2a" in mode or None, key_peers=mode != "a2a" or None
    )
    known = {field.name: getattr(call.params, field.name) for field in fields(AttentionParams)}
    params = AttentionParams(**known | {"cp_size": 2, "cp_comm_type": mode})
    if feature in handled:
        _refuse_other_features(call, group)
        assert get_attention_backend(params, Platform.current("cpu")).backend
        return
    with pytest.raises(NotImplementedError, match=feature):
        _refuse_other_features(call, group)
    if feature in USES:  # Users meet the selector first, which gives its reasons.
        with pytest.raises(NoBackendError):
            get_attention_backend(params, Platform.current("cpu"))


@pytest.mark.parametrize("name", Request._fields[3:])
def test_pytorchs_sdpa_gets_only_the_arguments_that_it_applies(name):
    request = Request(**dense(), **{name: object()})
    assert native.fits_native_sdpa(request) == (name in native.ARGUMENTS)


@every_feature
def test_only_the_listed_features_are_rehearsed(feature, monkeypatch):
    rehearsals = []
    monkeypatch.setattr(compile_ahead, "_kinds_seen", set())
    monkeypatch.setattr(compile_ahead, "_may_compile", lambda _call: True)
    monkeypatch.setattr(compile_ahead, "rehearse", rehearsals.append)
    for backends in (("hopper", "triton"), ("hopper", "triton"), ("flash4", "hopper")):
        compile_ahead.compile_ahead(call_with(feature), backends)
    assert len(rehearsals) == (feature in compile_ahead.FEATURES)
