"""Programs written against a release keep working, and what was stored with it keeps opening."""

import inspect
import json
import tomllib
from importlib import import_module

import pytest
import torch

from attn_dispatch import TransformerLayer, last_decision
from attn_dispatch.bench.workload_files import find_workloads
from attn_dispatch.selection.matrix import Capabilities
from tests.released import store, surface
from tests.support import DATA, ROOT

RELEASES = DATA / "released"
CPU = torch.device("cpu")


def stored(pattern):
    paths = sorted(RELEASES.glob(f"*/{pattern}"))
    assert paths, f"no release has {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda x: str(x.relative_to(RELEASES)))


def assert_same(results, expected):
    """The kernel may differ from the release's, and with it the order of the sums."""
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


@stored("surface.json")
def test_every_name_argument_flag_and_variable_is_still_there(path):
    assert not list(surface.breaks(json.loads(path.read_text()), surface.describe()))


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, *, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
    ids=lambda x: str(inspect.signature(x)) if callable(x) else None,
)
def test_the_comparison_tells_a_break_from_an_addition(changed, is_break):
    old = {"f": surface.parameters_of(lambda a, b=1, *, c=2: None)}
    assert any(surface.breaks(old, {"f": surface.parameters_of(changed)})) == is_break
    assert list(surface.breaks(old, {})) == ["f is gone"]


def test_the_docs_name_every_public_module():
    page = (ROOT / "docs/api.md").read_text()
    package = ROOT / "attn_dispatch"
    files = [*package.rglob("*.py"), *(package / "backends").rglob("*.py")]
    with_all = {x.relative_to(ROOT) for x in files if "\n__all__ = " in x.read_text()}
    names = {".".join(x.with_suffix("").parts).removesuffix(".__init__") for x in with_all}
    assert names == {*surface.MODULES, *surface.WITHIN_TRANSFORMER_ENGINE, surface.MEGATRON}
    assert all(f"| `{name}` |" in page and import_module(name).__all__ for name in surface.MODULES)


@stored("module_*.pt")
def test_a_pickled_layer_trains_as_it_did(path):
    saved = torch.load(path, weights_only=False)
    assert saved["layer"].last_decision.backend in saved["layer"].last_decision.explain()
    assert_same(store.train(saved["layer"], **saved["inputs"]), saved["results"])


@stored("state_*.pt")
def test_a_state_dict_gives_the_same_layer(path):
    saved = torch.load(path)
    layer = TransformerLayer(**saved["options"])
    layer.load_state_dict(saved["state"])
    assert_same(store.train(layer, **saved["inputs"]), saved["results"])


@stored("cache_*.pt")
def test_a_pickled_cache_goes_on_generating(path):
    layer, rope, cache = torch.load(path, weights_only=False)
    steps, outputs = torch.load(path.with_name(path.name.replace("cache", "steps")))
    assert cache.sequences == {7: 5, "a": 6}
    assert_same(store.generate(layer, rope, cache, steps), outputs)
    assert cache.sequences == {"new": 5, "a": 10}

    cache.reset()
    assert cache.num_free_pages == (12 if "paged" in path.name else 3)


@stored("program.pt2")
def test_an_exported_program_trains_at_another_size(path, ran):
    x, results = torch.load(path.with_name("program_call.pt"))
    assert_same(store.train(torch.export.load(path).module(), x), results)
    assert ran == [(last_decision().backend, "forward"), (last_decision().backend, "backward")]


@stored("workloads.toml")
def test_a_workload_file_opens_whole(path):
    tables = tomllib.loads(path.read_text())
    workloads = {x.name: x.model_dump(mode="json") for x in find_workloads([str(path)], CPU)}
    assert list(workloads) == list(tables)
    assert all(table.items() <= workloads[name].items() for name, table in tables.items())


@stored("capabilities/*.toml")
def test_a_capability_file_opens_whole(path):
    tables = tomllib.loads(path.read_text())
    devices = Capabilities.model_validate(tables).devices
    features = {name: set(table["features"]) for name, table in tables["devices"].items()}
    assert {name: set(support.features) for name, support in devices.items()} == features
