"""The one table of arguments, and what follows from it."""

import inspect
import os
import shutil
import subprocess
import sys

from attn_dispatch import attention, functional
from attn_dispatch.core.request import ARGUMENTS, Request
from tests.support import ROOT

MODS = "score_mod", "mask_mod", "block_mask"
CHECK_THE_COPY = """
import torch
from attn_dispatch import attention
from attn_dispatch.core.request import Request
from attn_dispatch.functional import attend
from tests.released import store
from tests.support import DATA

for line in (DATA / "op_schemas_v1.txt").read_text().splitlines():
    old = torch._C.parse_schema(line)
    new = getattr(torch.ops.attn_dispatch, old.name.split("::")[1]).default._schema
    assert new.is_backward_compatible_with(old)
    assert [x.name for x in new.arguments[-2:]] == ["gate", "temperature"]

x, results = torch.load(DATA / "released/da5dfb5/program_call.pt")
program = torch.export.load(DATA / "released/da5dfb5/program.pt2").module()
torch.testing.assert_close(store.train(program, x), results, atol=1e-4, rtol=1e-4)

from attn_dispatch.ops import lean_kernels as kernels
seen, plan_for = [], kernels.plan_for
kernels.plan_for = lambda request, *rest: seen.append(request) or plan_for(request, *rest)
q, gate = torch.randn(1, 4, 2, 8, requires_grad=True), torch.ones(2)
run = lambda: attend(Request(q, q, q, gate=gate, temperature=2.0)).sum()
torch.compile(run, fullgraph=True, backend="aot_eager")().backward()
assert torch.equal(seen[0].gate, gate) and seen[0].temperature == 2.0 and q.grad.any()
"""


def test_attention_has_the_arguments_and_defaults_of_the_table():
    parameters = inspect.signature(attention).parameters
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    assert set(parameters) == set(ARGUMENTS) - {"mods"} | set(MODS)
    assert defaults | {"mods": None} == Request._field_defaults | dict.fromkeys(MODS)


def test_attention_passes_each_argument_to_its_own_field(monkeypatch):
    monkeypatch.setattr(functional, "attend", lambda request: request)
    monkeypatch.setattr(functional, "mods_of", lambda q, *mods: mods == MODS and "mods")
    names = inspect.signature(attention).parameters
    assert tuple(attention(**{name: name for name in names})) == Request._fields


def test_arguments_added_to_the_table_reach_the_ops_and_keep_exported_programs_working(tmp_path):
    package = shutil.copytree(ROOT / "attn_dispatch", tmp_path / "attn_dispatch")
    table, end = package / "core/request.py", "\n\n\nARGUMENTS: "
    added = (
        "\n    gate: Annotated[Tensor | None, _FROZEN_TENSOR] = None"
        "\n    temperature: Annotated[float, Argument('float', as_finite)] = 1.0"
    )
    table.write_text(table.read_text().replace(end, added + end))
    done = subprocess.run(
        [sys.executable, "-c", CHECK_THE_COPY],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join((str(tmp_path), str(ROOT)))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
