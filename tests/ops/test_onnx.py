"""`torch.onnx.export` gives a graph that onnxruntime runs, and the plain operations are right."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from attn_dispatch import Platform, attention, intercept_sdpa
from attn_dispatch.functional import request_of, requested_results
from attn_dispatch.ops.decomposed import decomposed
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import assert_acceptable, assert_near, int32, packed, qkv, small_layer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*(axis name|training)")
AUTO = torch.export.Dim.DYNAMIC


def is_expressible(case):
    tensors = {"bias", "padding_mask", "arbitrary_mask", "paged"} & set(case.features)
    is_refused = (case.qkv_format == "thd" and tensors) or "batch_invariant" in case.features
    return case.kv_dtype.itemsize > 1 and not is_refused


CASES = filter(is_expressible, conformance.claimed_cases("unfused", Platform.current("cpu")))


@pytest.mark.parametrize("case", list(CASES), ids=str)
def test_the_plain_operations_are_right(case):
    def attend(**arguments):
        request = request_of(**arguments)
        return requested_results(request, *decomposed(request, "a test"))

    arguments = conformance.inputs_for("unfused", case, torch.device("cpu"), longest=24).arguments
    arguments["dropout_p"] = 0.0
    assert_acceptable(Reference(arguments).compare(evaluate(attend, arguments)))


class Call(torch.nn.Module):
    def __init__(self, function, names):
        super().__init__()
        self.function, self.names = function, names

    def forward(self, tensors):
        return self.function(**dict(zip(self.names, tensors, strict=True)))


def run_in_onnxruntime(program, tensors):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {x.name: tensor.numpy() for x, tensor in zip(session.get_inputs(), tensors, strict=True)}
    return [torch.from_numpy(x) for x in session.run(None, feed)]


def exported(model, *arguments, **options):
    pytest.importorskip("onnxscript")
    return torch.onnx.export(model, *arguments, verbose=False, **options)


def padded(batch, queries, keys):
    return {
        **qkv(batch, queries, keys, hkv=2, d=8),
        "bias": torch.randn(1, 4, queries, keys),
        "seqlens_kv": int32([keys, 0, 2][:batch]),
        "attention_mask": torch.rand(batch, keys) < 0.2,
        "sinks": torch.randn(4),
        "alibi_slopes": torch.rand(4),
    }


def tokens(*lengths):
    return {name: x for name, x in packed(lengths, spare=2, d=8).items() if torch.is_tensor(x)}


@pytest.mark.parametrize(
    ("first", "second", "dynamic", "options"),
    [
        (
            padded(2, 5, 7),
            padded(3, 9, 11),
            [(0, 1)] * 3 + [(2, 3), (0,), (0, 1), (), ()],
            {"attn_mask_type": "causal_bottom_right", "window_size": (3, 0), "softcap": 2.0},
        ),
        (
            tokens(3, 4, 2),
            tokens(5, 0, 1, 8),
            [(0,)] * 4,
            {"qkv_format": "thd", "score_mod": lambda x, b, h, i, j: x - (i - j).abs() / (h + 1)},
        ),
    ],
    ids=["padded", "packed"],
)
def test_a_graph_follows_new_sizes_and_lengths(first, second, dynamic, options):
    model = Call(lambda **given: attention(**given, **options), list(first)).eval()
    shapes = [[dict.fromkeys(axes, AUTO) for axes in dynamic]]
    program = exported(model, (list(first.values()),), dynamic_shapes=shapes)
    for given in (first, second):
        expected = Reference({**given, **options}).exact["out"].float()
        assert_near(run_in_onnxruntime(program, given.values()), [expected])


@pytest.mark.parametrize("is_exported_first", [False, True])
def test_a_layer_is_exported(is_exported_first):
    layer, x = small_layer(num_gqa_groups=2).eval(), torch.randn(2, 6, 32)
    program = exported(torch.export.export(layer, (x,)) if is_exported_first else layer, (x,))
    assert_near(run_in_onnxruntime(program, [x]), [layer(x).detach()])


def test_intercepted_sdpa_is_exported():
    (q, k, v), mask = qkv(d=8).values(), torch.rand(4, 4) < 0.8
    model = Call(F.scaled_dot_product_attention, ["query", "key", "value", "attn_mask"]).eval()
    with intercept_sdpa():
        program = exported(model, ([q, k, v, mask],))
    assert_near(run_in_onnxruntime(program, [q, k, v, mask]), [model([q, k, v, mask])])


def test_a_causal_graph_of_sdpa_takes_more_queries_than_keys():
    def sequences(queries, keys):
        return [torch.randn(2, 2, length, 8) for length in (queries, keys, keys)]

    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    model, later = Call(attend, ["query", "key", "value"]).eval(), sequences(6, 4)
    with intercept_sdpa():
        program = exported(model, (sequences(3, 5),), dynamic_shapes=[[{2: AUTO}] * 3])
    assert_near(run_in_onnxruntime(program, later), [model(later)])


def test_what_onnx_cannot_express_is_refused_by_name():
    model = Call(lambda **given: attention(**given, batch_invariant=True), list("qkv")).eval()
    with pytest.raises(Exception, match="ONNX cannot take attention with batch_invariant"):
        exported(model, (list(qkv().values()),))
