"""Mods under compilation, export, checkpointing and CUDA graphs."""

import io
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attn_dispatch import BlockMask, attention
from tests.support.helpers import half, on_gpus, targets, traced

ROWS = 40
HOW = ("function", "built", "from_mask_mod", "from_dense", "from_blocks")


class Layer(torch.nn.Module):
    def __init__(self, how, backend=None, dropout_p=0.0):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 9))
        self.how, self.options, self.gain = how, {"backend": backend, "dropout_p": dropout_p}, 0.5

    def forward(self, x, given):
        rows = x.size(1)

        def score_mod(s, b, h, i, j):
            return s * self.gain + self.table[h, (j - i).clamp(-4, 4) + 4]

        def mask_mod(b, h, i, j):
            return (given[i] == given[j]) | (j == rows - 1)

        if self.how == "function":
            mask = {"mask_mod": mask_mod}
        elif self.how == "from_mask_mod":
            mask = {"block_mask": BlockMask.from_mask_mod(mask_mod, rows, rows, block_size=16)}
        elif self.how == "from_dense":
            mask = {"block_mask": BlockMask.from_dense(visible=given[:, None] >= given)}
        elif self.how == "from_blocks":
            mask = {
                "block_mask": BlockMask.from_blocks(given[:, None], rows, rows, block_size=(1, 9))
            }
        else:
            mask = {"block_mask": given}
        return attention(x, x, x, score_mod=score_mod, **mask, **self.options)


def inputs(how, device="cpu", rows=ROWS):
    dtype = torch.float32 if device == "cpu" else half(device)
    x = torch.randn(2, rows, 2, 16, dtype=dtype, device=device, requires_grad=True)
    ids = torch.randint(4, (rows,), device=device)
    return x, BlockMask.from_dense(hidden=ids[:, None] < ids) if how == "built" else ids


def trained(run, layer, x, given):
    out = run(x, given)
    return out, *torch.autograd.grad(out.square().sum(), (x, layer.table))


def assert_same(run, layer, given, own=None):
    tolerance = {"atol": 0.05, "rtol": 0.05} if given[0].is_cuda else {}
    found = trained(run, own or layer, *given)
    torch.testing.assert_close(found, trained(layer, layer, *given), **tolerance)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@targets(None)
@pytest.mark.parametrize("how", HOW)
def test_one_graph_follows_new_tensors_and_lengths(backend, device, how):
    layer = Layer(how, backend).to(device)
    run = traced(layer, dynamic=True)
    assert_same(run, layer, inputs(how, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run, layer, inputs(how, device, ROWS + 7))


@targets(None, "triton")
def test_mods_under_inductor(backend, device):
    layer = Layer("from_mask_mod", backend).to(device)
    assert_same(torch.compile(layer, fullgraph=True), layer, inputs("from_mask_mod", device))


def test_a_graph_follows_a_changed_number():
    layer, given = Layer("function"), inputs("function")
    run = traced(layer)
    for layer.gain in (0.5, 0.25, 3):
        assert_same(run, layer, given)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("how", HOW)
@pytest.mark.filterwarnings("ignore:While compiling")
def test_an_exported_program_is_saved_and_trains(how, strict):
    layer, stored = Layer(how), io.BytesIO()
    program = torch.export.export(layer, inputs(how), strict=strict)
    program.example_inputs = None
    torch.export.save(program, stored)
    loaded = torch.export.load(io.BytesIO(stored.getvalue())).module()
    assert_same(loaded, layer, inputs(how), loaded)


def test_an_unsupported_operation_is_named_under_compilation():
    x = inputs("function")[0]
    run = traced(lambda: attention(x, x, x, score_mod=lambda s, *_: torch.special.bessel_j0(s)))
    with pytest.raises(Exception, match="bessel_j0"):
        run()


@targets("unfused", "triton", "hopper")
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, [])},
    ],
    ids=["reentrant", "hooks", "selective"],
)
def test_a_checkpoint_repeats_its_dropout(backend, device, options):
    layer, (x, given) = Layer("built", backend, 0.3).to(device), inputs("built", device, 20)
    found = []
    for run in (layer, partial(checkpoint, layer, **options)):
        torch.manual_seed(0)
        x.grad = layer.table.grad = None
        run(x, given).square().sum().backward()
        found.append((x.grad, layer.table.grad))
    torch.testing.assert_close(*found, atol=0.05 if x.is_cuda else 1e-4, rtol=0.01)


@on_gpus("triton", "hopper")
@pytest.mark.parametrize("how", ["function", "from_mask_mod", "from_blocks"])
def test_a_cuda_graph_reads_new_values_and_makes_no_sync(backend, device, how):
    layer, given = Layer(how, backend).to(device), inputs(how, device, 300)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trained(layer, layer, *given)
    with torch.cuda.graph(graph, stream=stream):
        results = trained(layer, layer, *given)
    results = [x.detach() for x in results]
    given[1].random_(4)
    layer.table.detach().normal_()
    graph.replay()
    torch.testing.assert_close(results, [*trained(layer, layer, *given)], atol=0.05, rtol=0.05)
