"""The `attn-dispatch bench` command."""

import warnings
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from attn_dispatch.backends import registry
from attn_dispatch.bench import flashinfer_peer
from attn_dispatch.bench.runner import DISPATCHER, FLASHINFER, PEERS, Result, run_workload
from attn_dispatch.bench.summary import summaries
from attn_dispatch.bench.workload_files import find_workloads, shipped_workloads
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.cli import common
from attn_dispatch.cli.common import call_option
from attn_dispatch.core.errors import SlowPathWarning, check_choice
from attn_dispatch.core.memory import is_out_of_memory, require_memory
from attn_dispatch.core.params import dtype_name
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.settings import current_settings
from attn_dispatch.selection.slow_start import warm_up

_FLAGS = {"lengths": "--padded", "train = false": "--inference"}
_NO_MEMORY = "out of memory: the check needs the inputs, and several fp64 copies of a head's scores"
_COLUMNS = {
    "forward_ms": ("fwd ms", ".3f"),
    "total_ms": ("total ms", ".3f"),
    "wall_ms": ("wall ms", ".3f"),
    "host_us": ("host us", ".0f"),
    "tflops": ("TFLOP/s", ".3g"),
    "peak_mib": ("peak MiB", ".0f"),
    "vs_best_peer": ("vs best peer", ".2f"),
    "wall_vs_sdpa": ("wall vs SDPA", ".2f"),
    "vs_copy": ("vs copy", ".2f"),
}


def bench(
    context: typer.Context,
    workloads: Annotated[
        list[str] | None,
        typer.Argument(help="Names of workloads, or TOML files. By default workloads.toml."),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(help="A comma list of: dispatcher, backends, peers, or their names."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs per contender.")] = 15,
    slow_start: Annotated[
        bool,
        typer.Option("--slow-start", help="Call warm_up() first, so flash4 serves more calls."),
    ] = False,
    as_json: common.Json = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the results into this file.")] = None,
    seqlen: Annotated[
        int | None, call_option("Queries per sequence: times your own shape.", "--seqlen", "-s")
    ] = None,
    dtype: common.Dtype = "bf16",
    batch: common.Batch = 1,
    seqlen_kv: common.SeqlenKv = None,
    heads: common.Heads = 16,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = 64,
    head_dim_v: common.HeadDimV = None,
    causal: Annotated[bool, call_option("Causal, aligned bottom right.")] = True,
    window: Annotated[int | None, call_option("Keys visible before the query's own.")] = None,
    padded: Annotated[bool, call_option("Lengths from full down to half.", "--padded")] = False,
    prefix_docs: Annotated[int, call_option("A dense mask of this many documents.")] = 0,
    bias: Annotated[
        bool, call_option("With a trained bias, shared by the batch.", "--bias")
    ] = False,
    alibi: common.Alibi = False,
    sinks: common.Sinks = False,
    softcap: common.Softcap = None,
    dropout: common.Dropout = 0.0,
    inference: common.Inference = False,
    page_size: Annotated[int | None, call_option("Keys and values in pages of this size.")] = None,
    fp8: Annotated[str | None, call_option("kv or qkv: those tensors in e4m3.")] = None,
) -> None:
    """Time the dispatcher, each backend and the peer libraries, checking every answer first."""
    platform = Platform.current()
    device = torch.device(platform.local_device or "cpu")
    with common.usage_errors():
        current_settings()
        contenders = _contenders(only)
        shape = {name: x for name, x in context.params.items() if name in Workload.model_fields}
        if seqlen is None:
            _refuse_stray_flags(context, [*shape, "inference", "padded"])
        plot = common.expand_home(plot)
        chart = plot and _chart(plot, contenders)
        chosen = find_workloads(workloads or ([] if seqlen else [*shipped_workloads()]), device)
        if seqlen is not None:
            shape["dtype"] = dtype_name(common.parse_dtype(dtype))
            if padded:
                # Run out of memory before building a list as long as the batch.
                require_memory(Workload(name="", **shape).input_bytes(), device)
                shape["lengths"] = [seqlen - seqlen * n // (2 * batch) for n in range(batch)]
            chosen.append(Workload(name="custom", train=not inference, **shape).checked(_flag))

    if slow_start:
        warm_up()
    warnings.simplefilter("ignore", SlowPathWarning)  # the table shows that anyway
    console, runs = common.console(), []
    if not as_json:
        scaled = ", named workloads scaled down" if device.type == "cpu" else ""
        console.print(f"On {platform}{scaled}. Total is forward plus backward, if it trains.")
        console.print("Wall is the same for calls made back to back, where the host counts too.\n")
    for number, workload in enumerate(chosen):
        try:
            with common.working_on(workload.name, number, len(chosen)) as report_stage:
                results = run_workload(workload, contenders, device, repeats, report_stage)
            shown: Table | str = _table(workload, results)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            results = [Result(DISPATCHER, "error", _NO_MEMORY)]
            shown = f"{workload.name}: {_NO_MEMORY}"
        runs.append((workload, results))
        if not as_json:
            console.print(shown)

    rows = [(workload.name, results) for workload, results in runs]
    if as_json:
        common.print_json(
            {
                "platform": common.platform_record(platform),
                "workloads": [_record(*run) for run in runs],
                "summaries": [summary._asdict() for summary in summaries(rows)],
                "wall_summaries": [summary._asdict() for summary in summaries(rows, "wall")],
            }
        )
    else:
        console.print(*map(str, summaries(rows) + summaries(rows, "wall")), sep="\n")
    if chart:
        chart.draw(rows, str(platform)).savefig(plot, dpi=120)
    results = [result for _, of_workload in runs for result in of_workload]
    if any(x.is_our_failure for x in results) or not any(x.status == "ok" for x in results):
        raise typer.Exit(common.FAILED)


def _record(workload: Workload, results: list[Result]) -> dict[str, Any]:
    return {"workload": workload.model_dump(), "results": list(map(asdict, results))}


def _contenders(only: str | None) -> list[str]:
    names = [word.strip().lower() for word in (only or "").split(",") if word.strip()]
    everyone = DISPATCHER, *registry.names(), *PEERS
    groups = {"backends": registry.names(), "peers": tuple(PEERS), **registry.FAMILIES}
    groups |= {alias: groups[family] for alias, family in registry.ALIASES.items()}
    for name in names:
        check_choice("--only", name, (*everyone, *groups))
    wanted = {member for name in names for member in groups.get(name, (name,))}
    absent = set() if flashinfer_peer.is_installed() else FLASHINFER.keys() - names
    return [name for name in everyone if (name in wanted or not names) and name not in absent]


def _refuse_stray_flags(context: Any, names: list[str]) -> None:
    for name in names:
        if context.get_parameter_source(name).name == "COMMANDLINE":
            raise ValueError(f"the flag for {name} describes your own shape: add --seqlen")


def _flag(field: str) -> str:
    return _FLAGS.get(field) or f"--{field.replace('_', '-')}"


def _chart(path: Path, contenders: list[str]) -> ModuleType:
    """Import the chart module, and raise before the run for anything that would stop it."""
    if DISPATCHER not in contenders or PEERS.keys().isdisjoint(contenders):
        raise ValueError("--plot compares the dispatcher with peers: --only must keep both")
    try:
        from attn_dispatch.bench import chart
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib, the 'plot' extra: {error}") from None
    chart.check_path(path)
    return chart


def _table(workload: Workload, results: list[Result]) -> Table:
    rows, keys = workload.rows
    sizes = f"b={workload.batch} sq={rows} skv={keys} h={workload.heads} d={workload.head_dim}"
    table = common.new_table(f"{workload.name} ({workload.dtype} {sizes})", "contender")
    filled = {name for x in results for name in _COLUMNS if getattr(x, name) is not None}
    columns = {name: x for name, x in _COLUMNS.items() if name in filled}
    for heading, _ in columns.values():
        table.add_column(heading, justify="right")
    table.add_column("notes", overflow="fold")
    for result in results:
        values = [(getattr(result, name), spec) for name, (_, spec) in columns.items()]
        status = "" if result.status == "ok" else f"{result.status}: ".replace("wrong", "WRONG")
        table.add_row(
            result.contender,
            *("-" if value is None else format(value, spec) for value, spec in values),
            status + result.note,
            style="bold" if result.contender == DISPATCHER else None,
        )
    return table
