"""Who may run: the argument, `use_backend`, the variables and a user's file."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attn_dispatch import NoBackendError, attention, last_decision, use_backend
from tests.selection.test_selector import SMALL_HEADS, decide
from tests.support import DATA
from tests.support.helpers import qkv

CONFIG = (DATA / "config_v1.toml").read_text()


@pytest.fixture
def env(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name if name.startswith("NVTE") else f"ATTN_DISPATCH_{name}", value)

    return set_all


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"BACKEND": " Triton "}, "triton"),
        ({"BACKEND": "FUSED"}, "cudnn_torch"),
        ({"BACKEND": "cudnn-frontend, flash,"}, "cudnn_frontend"),
        ({"BACKEND": "", "DISABLE": " ", "NVTE_FLASH_ATTN": ""}, "hopper"),
        ({"DISABLE": "hopper"}, "cudnn_torch + flash4"),
        ({"DISABLE": "triton"}, "cudnn_torch + flash4"),
        ({"DISABLE": "hopper,flash4"}, "cudnn_torch"),
        ({"DISABLE": "hopper,flash,cudnn"}, "triton"),
        ({"BACKEND": "flash", "DISABLE": "flash4"}, "flash_torch"),
        ({"DISABLE": "hopper", "NVTE_FLASH_ATTN": "0", "NVTE_FUSED_ATTN": "Off"}, "triton"),
        ({"DISABLE": "hopper", "NVTE_FLASH_ATTN": "1"}, "cudnn_torch + flash4"),
        ({"NVTE_FLASH_ATTN": "0", "BACKEND": "flash"}, "flash4"),
    ],
)
def test_variables_choose(env, variables, expected):
    assert decide().backend == "hopper"
    env(**variables)
    forward, _, backward = expected.partition(" + ")
    assert (decide().backend, decide().backward_backend) == (forward, backward or forward)


def test_precedence(env, ran):
    env(BACKEND="unfused", DISABLE="flash")
    attention(**qkv())
    with use_backend("flash"):
        attention(**qkv())
        attention(**qkv(), backend="unfused")
        with use_backend(None):
            attention(**qkv())
    assert [name for name, _ in ran] == ["unfused", "flash_torch", "unfused", "unfused"]


def test_a_list_falls_through_in_order_and_keeps_both_passes():
    with use_backend(["cudnn_torch", "flash4", "triton"]):
        decision = decide(qkv_format="thd")
        assert decision.available == ("flash4", "triton")
        assert decide(**SMALL_HEADS).backward_backend == "cudnn_torch"


def test_a_forced_family_does_not_bring_back_a_disabled_member(env):
    env(DISABLE="flash4,flash2")
    with use_backend("flash"):
        assert decide().available == ("flash_torch",)
        with pytest.raises(NoBackendError, match="disabled by ATTN_DISPATCH_DISABLE"):
            decide(deterministic=True)
    with use_backend("flash4"):
        assert decide().backend == "flash4"


def test_a_forced_backend_never_falls_back(env, ran):
    arguments = qkv(dtype=torch.float64)
    with pytest.raises(NoBackendError, match="could run on unfused: change the backend argument"):
        attention(**arguments, softcap=5, backend="flash_torch")
    env(NVTE_UNFUSED_ATTN="0")
    with pytest.raises(NoBackendError, match="change NVTE_UNFUSED_ATTN=0"):
        attention(**arguments, softcap=5)
    assert not ran


def test_use_backend_is_scoped_to_the_thread_and_the_block():
    def chosen():
        attention(**qkv())
        return last_decision().backend

    with use_backend("unfused"), ThreadPoolExecutor(1) as pool:
        assert (chosen(), pool.submit(chosen).result()) == ("unfused", "flash_torch")
    with pytest.raises(KeyError), use_backend("unfused"):
        raise KeyError
    assert chosen() == "flash_torch"
    assert use_backend("unfused")(chosen)() == "unfused"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"DETERMINISTIC": "TRUE"}, True),
        ({"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}, True),
        ({"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "DETERMINISTIC": "0"}, False),
    ],
)
def test_determinism_variables(env, variables, expected):
    env(**variables)
    assert ("flash_torch" in decide().rejected) == expected
    assert "flash_torch" in decide(deterministic=False).available


def test_determinism_follows_torch():
    torch.use_deterministic_algorithms(True)
    try:
        assert decide().rejected["flash_torch"][0].field == "deterministic"
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "name", ["BACKEND", "DISABLE", "LOG", "CHECK", "DETERMINISTIC", "NVTE_DEBUG_LEVEL"]
)
def test_an_unknown_value_names_the_variable_and_its_choices(env, name):
    env(**{name: "maybe"})
    with pytest.raises(ValueError, match=f"{name} .*'maybe'; expected one"):
        attention(**qkv())


@pytest.mark.parametrize(
    ("variables", "levels"),
    [
        ({"LOG": "Info"}, [logging.INFO]),
        ({"LOG": "debug"}, [logging.DEBUG]),
        ({"NVTE_DEBUG": "1", "NVTE_DEBUG_LEVEL": "2"}, [logging.DEBUG]),
        ({"NVTE_DEBUG_LEVEL": "2"}, []),
        ({"NVTE_DEBUG": "1", "NVTE_DEBUG_LEVEL": "1", "LOG": "off"}, []),
    ],
)
def test_each_new_decision_is_logged_once(env, caplog, variables, levels):
    env(**variables)
    decide(), decide()
    assert [record.levelno for record in caplog.records] == levels
    assert ("hopper on h100" in caplog.text) == bool(levels)
    assert ("also available" in caplog.text) == (levels == [logging.DEBUG])


def test_the_log_shows_without_any_logging_setup(env, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("attn_dispatch"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("attn_dispatch"), "handlers", [])
    env(LOG="on")
    decide()
    assert capsys.readouterr().err.startswith("attn_dispatch: [bfloat16 bshd b=2")


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.upper().replace("TRUE", "true").encode(),
    ],
    ids=["plain", "bom_and_crlf", "utf16", "upper_case"],
)
def test_a_users_file_routes_and_disables(env, tmp_path, data):
    (tmp_path / "routes.toml").write_bytes(data)
    env(CONFIG=str(tmp_path / "routes.toml"))
    decision = decide()
    assert (decision.backend, decision.backward_backend) == ("triton", "cudnn_frontend")
    assert decision.why.lower() == "measured on our cluster"
    assert str(decision.rejected["flash4"][0]) == "disabled by ATTN_DISPATCH_CONFIG"
    assert decide(is_training=False).backend == "hopper"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("disabel = []", "unknown key disabel"),
        ("disable = ['flesh']", "'flesh'"),
        ("disable = 4", "disable: "),
        ("format_version = 2", "format_version"),
        ("[[routes]]\nforward = ['triton']\nwhen = { head = 4 }", "unknown field 'head'"),
        ("[[routes]]\nbackward = ['triton']", "routes.0.forward"),
        ("disable = [", "Invalid"),
        (None, "No such file"),
        ("format_version = true", "format_version: True is not a number"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(env, tmp_path, text, words):
    if text:
        (tmp_path / "bad.toml").write_text(text)
    env(CONFIG=str(tmp_path / "bad.toml"))
    with pytest.raises(ValueError, match=f"ATTN_DISPATCH_CONFIG=.*bad.toml: .*{words}"):
        decide()


def route_when(condition, env, folder):
    (folder / "a.toml").write_text(f"[[routes]]\nforward = ['triton']\nwhen = {{ {condition} }}")
    env(CONFIG=str(folder / "a.toml"))


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("device = 'gpu'", "device is 'gpu'"),
        ("device = ['cpu', 'cuda:0']", "device is 'cuda:0'"),
        ("device = 'hip'", "device is 'hip'; expected cuda, rocm"),
        ("head_dim = { min = 128, max = 64 }", "in head_dim, .*min is 128; expected at most max"),
        ("flops = { min = 4, max = 1 }", "in flops, .*min is 4"),
        ("sm = { min = 89, max = 90, exclude = [89, 90] }", "in sm, .*exclude leaves no number"),
        ("sm = { max = true }", "in sm, max: True is not a number"),
        ("sm = { exclude = ['sm90'] }", "in sm, exclude.0: Input should be a valid integer"),
        ("sm = { most = 90 }", "in sm, unknown key most"),
        ("seqlen_q = { max = -1 }", "in seqlen_q, max: "),
        ("batch_size = -1", "batch_size is -1"),
        ("mask = []", "mask is an empty list"),
        ("num_heads = 0", "no call has num_heads 0"),
        ("device = 'cpu', sm = 90", "no call has sm 90 with device cpu"),
        ("bias = false, bias_grad = true", "no call has bias_grad True with bias False"),
        ("qkv_format = 'thd', sequences = 'dense'", "no call has qkv_format thd with sequences"),
        ("head_dim_v = 128, head_dim = { max = 64 }", "no call has head_dim_v 128 with head_dim"),
    ],
)
def test_a_route_that_no_call_matches_is_refused(env, tmp_path, condition, words):
    route_when(condition, env, tmp_path)
    with pytest.raises(ValueError, match=f"a.toml: routes.0.when: {words}"):
        decide()


@pytest.mark.parametrize(
    "condition",
    [
        "device = ['cuda', 'rocm', 'mps', 'xpu', 'npu'], sm = { min = 90, max = 90.0 }",
        "sm = { min = 89, max = 91, exclude = [89, 91] }, batch_size = { exclude = [] }",
        "bias = false, bias_grad = [true, false], bias_shape = ['none', '1hss']",
    ],
)
def test_an_unusual_route_still_matches(env, tmp_path, condition):
    route_when(condition, env, tmp_path)
    assert decide().backend == "triton"
