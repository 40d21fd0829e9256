"""Which of a program's calls reach us under `attn-dispatch run`, and how they are counted."""

import pytest

from attn_dispatch.cli.run_report import as_text
from tests.runner.conftest import PRELUDE


def counts(report, *fields):
    return {tuple(row[name] for name in fields): row["count"] for row in report["calls"]}


def test_every_thread_and_every_spelling_of_sdpa_is_served(folder):
    report = folder.report("""
        import pickle, threading, warnings
        from torch.nn.functional import scaled_dot_product_attention as sdpa
        import attn_dispatch

        warnings.simplefilter("error")
        thread = threading.Thread(target=attend, args=(1, 1, 8, 16))
        thread.start()
        thread.join()
        q = torch.randn(1, 2, 8, 16)
        out = sdpa(query=q, key=q, value=q, is_causal=True)
        right = torch.ops.aten.scaled_dot_product_attention(q, q, q, is_causal=True)
        torch.testing.assert_close(out, right)
        torch.nn.TransformerEncoderLayer(48, 3, dropout=0.0)(torch.randn(8, 1, 48))
        with attn_dispatch.intercept_sdpa():
            attend(1, 4, 8, 16)
        attn_dispatch.attention(q, q, q, backend="unfused")
        assert pickle.loads(pickle.dumps(sdpa)) is sdpa
        assert b"attn_dispatch" not in pickle.dumps(sdpa)
    """)
    served = {("sdpa", heads, "flash_torch"): 1 for heads in (1, 2, 3, 4)}
    assert counts(report, "entry", "heads", "backend") == served | {("attention", 8, "unfused"): 1}
    assert report["comparison"] is None


def test_a_growing_decode_is_one_row(folder):
    report = folder.report(
        """
        q = torch.randn(2, 4, 1, 16)
        for keys in range(2, 300):
            k = torch.randn(2, 2, keys, 16)
            for layer in range(2):
                F.scaled_dot_product_attention(q, k, k, enable_gqa=True)
        """,
        "--compare",
    )
    (row,) = report["calls"]
    assert (row["count"], row["seqlen_q"], row["seqlen_kv"]) == (596, [1, 1], [2, 299])
    assert 1 < len(row["timed"]) <= 4


def test_calls_that_only_pytorch_takes_stay_with_it(folder):
    report = folder.report("""
        import pytest
        from torch.nn.attention.bias import causal_lower_right
        import attn_dispatch

        class Model(torch.nn.Module):
            def forward(self, q):
                return F.scaled_dot_product_attention(q, q, q, is_causal=True)

        q = torch.randn(1, 2, 8, 16)
        graphs = [torch.fx.symbolic_trace(Model()), torch.export.export(Model(), (q,)).module()]
        assert not any("attn_dispatch" in graph.code for graph in graphs)
        if torch.__version__ < "2.16":
            graphs += [torch.jit.script(Model()), torch.jit.trace(Model(), q, check_trace=False)]
            assert "attn_dispatch" not in graphs[-1].code
        for graph in graphs:
            torch.testing.assert_close(graph(q), Model()(q))

        attend(scale=float("inf"))
        attend(scale=float("inf"), attn_mask=causal_lower_right(8, 8))
        with pytest.raises(RuntimeError):  # as from PyTorch, where ours is a ValueError
            F.scaled_dot_product_attention(q, q[..., :3], q)
        with attn_dispatch.use_backend("flash4"), pytest.raises(attn_dispatch.NoBackendError):
            attend()
        with attn_dispatch.use_backend("unfused"), pytest.raises(ValueError, match="scale"):
            attend(scale=float("inf"))
    """)
    stays = {stay["reason"]: stay["calls"] for stay in report["stayed_on_sdpa"]}
    assert stays.pop("scale is inf; expected a finite number") == 2
    assert ["query is a Proxy" in reason for reason in stays] == [True, False]
    assert "exported" in list(stays)[1]


def test_modes_and_classes_that_define_sdpa_are_still_asked(folder):
    report = folder.report("""
        import attn_dispatch
        from torch.overrides import TorchFunctionMode

        class Doubling(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                out = func(*args, **(kwargs or {}))
                return 2 * out if func is F.scaled_dot_product_attention else out

        class Boxed:
            def __init__(self, tensor):
                self.tensor = tensor

            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                assert func is F.scaled_dot_product_attention
                return func(*(x.tensor for x in args))

        def plainly(q):
            return F.scaled_dot_product_attention(q, q, q)

        def in_modes(q):
            with Doubling(), torch.device("cpu"):
                return plainly(q)

        q = torch.randn(1, 2, 8, 16)
        expected = torch.ops.aten.scaled_dot_product_attention(q, q, q)
        torch.testing.assert_close(plainly(Boxed(q)), expected)
        torch.testing.assert_close(in_modes(q), 2 * expected)
        compiled = torch.compile(plainly, backend="aot_eager", fullgraph=True)
        with Doubling(), torch.device("cpu"):
            out = compiled(q)
        torch.testing.assert_close(out, 2 * expected)
        with attn_dispatch.intercept_sdpa():
            torch.testing.assert_close(plainly(q), expected)
            torch.testing.assert_close(compiled(q), expected)
    """)
    assert counts(report, "entry") == {("sdpa",): 3, ("compiled",): 2}


def test_other_derivatives_have_rows_and_leave_the_gain_open(folder):
    source = """
        def f(q):
            return F.scaled_dot_product_attention(q, q, q)

        q = torch.randn(1, 2, 8, 16)
        for _ in range(20):
            torch.func.jvp(f, (q,), (q,))
        (grad,) = torch.autograd.grad(f(q.requires_grad_()).sin().sum(), q, create_graph=True)
        grad.square().sum().backward()
    """
    report = folder.report(source, "--compare")
    rows = {(x["entry"], *x["options"]): x for x in report["calls"] if x["backend"] == "unfused"}
    assert {key: row["count"] for key, row in rows.items()} == {
        ("sdpa", "jvp"): 20,
        ("autograd", "higher order"): 1,
    }
    assert [("not_compared" in x) for x in report["calls"]].count(True) == len(rows)
    assert report["comparison"] is None
    assert "cannot say what the program gains" in as_text(report, for_stderr=False)


def test_a_kernels_failure_is_not_retried_on_pytorch(folder):
    report = folder.report("""
        import pytest
        from attn_dispatch.backends.unfused import scores

        def fail(*_):
            raise ValueError("a bug")

        scores.compute = fail
        with pytest.raises(ValueError, match="a bug"):
            attend(dropout_p=0.5)
    """)
    assert report["calls"] == report["stayed_on_sdpa"] == []


def test_compiled_calls_are_counted_as_they_run(folder):
    source = """
        layer = torch.nn.TransformerEncoderLayer(32, 2, dropout=0.0)
        def step(q, x):
            return F.scaled_dot_product_attention(q, q, q).sum() + layer(x).sum()

        compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
        q, x = torch.randn(1, 3, 8, 16), torch.randn(8, 1, 32)
        for _ in range(5):
            compiled(q, x).backward()
    """
    report = folder.report(source, "--compare")
    fields = "entry", "heads", "backward_passes"
    assert counts(report, *fields) == {("compiled", 3, 0): 5, ("compiled", 2, 5): 5}
    assert report["stayed_on_sdpa"] == []


def test_calls_under_a_flop_counter_are_counted_once(folder):
    source = """
        from torch.utils.flop_counter import FlopCounterMode

        for heads, counted_step in ((2, 0), (3, 2)):
            for step in range(4):
                if step == counted_step:
                    with FlopCounterMode(display=False) as counter:
                        attend(1, heads, 8, 16)
                    assert counter.get_total_flops() == 4 * heads * 8 * 8 * 16
                else:
                    attend(1, heads, 8, 16)
        import attn_dispatch
        q = torch.randn(1, 8, 4, 16)
        for is_counted in (True, False, True, False):
            with FlopCounterMode(display=False) if is_counted else torch.enable_grad():
                attn_dispatch.attention(q, q, q)
    """
    assert counts(folder.report(source), "heads") == {(2,): 4, (3,): 4, (4,): 4}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_model_under_inductor_is_compared(folder, mode):
    source = f"""
        def step(q):
            return F.scaled_dot_product_attention(2 * q, q, q, is_causal=True).float().sum()

        compiled = torch.compile(step, mode={mode!r}, fullgraph=True)
        for _ in range(20):
            q = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            found = torch.autograd.grad(compiled(q), q)[0].clone()
        x = q.double()
        loss = torch.ops.aten.scaled_dot_product_attention(2 * x, x, x, is_causal=True).sum()
        (expected,) = torch.autograd.grad(loss, q)
        assert (found - expected).norm() < 0.02 * expected.norm()
    """
    report = folder.report(source, "--compare")
    (row,), has_graphs = report["calls"], mode == "reduce-overhead"
    assert (row["entry"], row["device"]) == ("compiled", "cuda:0")
    assert (row["count"] == 20) != has_graphs  # Replays are not counted.
    assert report["comparison"]["has_cuda_graphs"] == has_graphs


def test_no_call_is_said_plainly(folder):
    source = """
        layer = torch.nn.TransformerEncoderLayer(32, 2, batch_first=True).eval()
        with torch.no_grad():
            layer(torch.randn(1, 8, 32))
    """
    folder.write("script.py", source, PRELUDE)
    text = folder.run("--compare", "script.py").stderr
    assert "No attention call reached attn-dispatch" in text
    assert "set_fastpath_enabled(False)" in text


def test_the_name_works_in_transformers_which_still_knows_that_flash_attn_is_missing(folder):
    source = """
        import flash_attn
        import transformers as hf
        from diffusers.utils import is_flash_attn_available

        assert not is_flash_attn_available()
        assert not hf.utils.import_utils.is_flash_attn_greater_or_equal("2.0")
        sizes = dict(hidden_size=32, intermediate_size=8, num_attention_heads=2, vocab_size=9)
        config = hf.LlamaConfig(num_hidden_layers=3, **sizes)
        model = hf.AutoModel.from_config(config, attn_implementation="attn_dispatch")
        model(torch.ones(1, 4, dtype=torch.long)).last_hidden_state.sum().backward()
    """
    report = folder.report(source, "--compare")
    assert counts(report, "entry", "backward_passes") == {("transformers", 3): 3}


def test_flash_attn_is_served_beside_flash_attention_4(folder):
    folder.write("flash_attn/cute/__init__.py", "IS_FA4 = True")
    report = folder.report("""
        import flash_attn
        from flash_attn.bert_padding import pad_input, unpad_input
        from flash_attn.cute import IS_FA4
        from flash_attn.flash_attn_interface import flash_attn_varlen_func

        assert flash_attn.__version__.startswith("2.8")
        x, indices, offsets, longest, _ = unpad_input(torch.randn(2, 4, 1, 8), torch.eye(2, 4))
        out = flash_attn_varlen_func(x, x, x, offsets, offsets, longest, longest)
        assert pad_input(out, indices, 2, 4).shape == (2, 4, 1, 8)
    """)
    assert counts(report, "entry") == {("flash_attn",): 1}


def test_a_missing_part_of_flash_attn_is_explained(folder):
    folder.write("script.py", "import flash_attn.layers.rotary")
    done = folder.run("script.py")
    assert done.returncode == 1
    assert "No module named 'flash_attn.layers'" in done.stderr
    assert "pass --no-flash-attn" in done.stderr


@pytest.mark.parametrize("is_installed", [True, False])
def test_flash_attn_is_left_alone_if_it_is_installed_or_if_asked(folder, is_installed):
    if is_installed:
        folder.write("flash_attn/__init__.py", "")
        folder.write("flash_attn/bert_padding.py", "pad_input = None")
    folder.write("script.py", "from flash_attn.bert_padding import pad_input; print(pad_input)")
    done = folder.run(*([] if is_installed else ["--no-flash-attn"]), "script.py")
    assert done.stdout == "None\n" if is_installed else "ModuleNotFoundError" in done.stderr
