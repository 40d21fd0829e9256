"""The generator of docs/architectures.md gives each verdict, and finds planted faults."""

from unittest.mock import Mock

import pytest
from transformers import AttentionInterface

from attn_dispatch.integrations.transformers import attention, attention_forward, masks
from attn_dispatch.testing.architectures import verdicts
from attn_dispatch.testing.architectures.__main__ import main
from attn_dispatch.testing.architectures.verdicts import Verdict, check
from tests.support import ROOT

TEXT = "text, right padding, left padding"
EXPECTED = {
    "mistral": (Verdict.MATCHES, f"{TEXT}, a cache", ""),
    "vit": (Verdict.MATCHES, "images", ""),
    "whisper": (Verdict.MATCHES, "text, audio, right padding, a cache", ""),
    "llava": (Verdict.MATCHES, f"{TEXT}, a cache, images alone", ""),
    "roformer": (Verdict.REFUSED, TEXT, "This model reads its attention mask itself."),
    "deberta-v2": (Verdict.OWN, TEXT, "A warning names DisentangledSelfAttention."),
    "fnet": (Verdict.NONE, "text", ""),
    "patchtst": (
        Verdict.UNCHECKED,
        "",
        "It takes none of the generic inputs, even with eager attention.",
    ),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_verdict_is_the_one_on_the_page(name):
    verdict, inputs, note, _ = check(name)
    assert (verdict, inputs, note) == EXPECTED[name]
    page = (ROOT / "docs/architectures.md").read_text().splitlines()
    (row,) = (x for x in page if x.startswith(f"| `{name}` |"))
    assert row.endswith(f"| {verdict} | {inputs} | {note} |")
    assert AttentionInterface()["attn_dispatch"] is attention_forward


@pytest.mark.parametrize(
    ("fault", "shows_with"),
    [
        (lambda x: x._replace(softmax_scale=x.softmax_scale * 1.01), "text"),
        (lambda x: x._replace(window_size=None), "text"),
        (lambda x: x._replace(seqlens_kv=None), "right padding"),
        (lambda x: x._replace(attention_mask=None), "left padding"),
        (lambda x: x._replace(attn_mask_type="causal", bottom_right_diagonal=False), "a cache"),
    ],
    ids=["scale", "window", "lengths", "mask", "diagonal"],
)
def test_a_planted_fault_differs(fault, shows_with, monkeypatch):
    request = attention.Request
    monkeypatch.setattr(attention, "Request", lambda *args, **named: fault(request(*args, **named)))
    result = check("mistral")
    assert result.verdict is Verdict.DIFFERS
    assert result.note.startswith(f"With {shows_with},")


def test_an_error_that_is_no_refusal_differs_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(masks, "_band_of", Mock(side_effect=KeyError("planted")))
    assert main(["bert"]) == 1
    assert "bert: differs." in capsys.readouterr().out


def test_a_comparison_that_would_pass_a_wrong_scale_is_no_match(monkeypatch):
    monkeypatch.setattr(verdicts, "TOLERANCE", 10)
    assert check("vit").verdict is Verdict.UNCHECKED


def test_a_model_that_stays_large_is_not_built(monkeypatch):
    monkeypatch.setattr(verdicts, "_MOST_ELEMENTS", 1000)
    result = check("vit")
    assert result.verdict is Verdict.UNCHECKED
    assert "too large" in result.error


def test_the_command_writes_a_page(tmp_path, capsys):
    assert main(["vit", "--output", str(tmp_path / "page.md")]) == 0
    assert capsys.readouterr().out == "vit: matches. Inputs: images.\n"
    page = (tmp_path / "page.md").read_text()
    assert "| matches | 1 |" in page
    assert "| `vit` | ViTModel | matches | images |  |" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["lama"], "Did you mean llama"), (["vit", "--output", "no/such/page.md"], "--output is")],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    out, error = capsys.readouterr()
    assert message in error
    assert not out
