"""`attn-dispatch bench`"""

import warnings
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from attn_dispatch.backends import registry
from attn_dispatch.bench.runner import DISPATCHER, PEERS, Result, run_workload
from attn_dispatch.bench.workloads import Workload, shipped_workloads
from attn_dispatch.cli import common
from attn_dispatch.cli.common import call_option
from attn_dispatch.core.errors import SlowPathWarning, check_choice
from attn_dispatch.core.params import dtype_name
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.settings import current_settings

_COLUMNS = {
    "forward_ms": ("fwd ms", ".3f"),
    "total_ms": ("total ms", ".3f"),
    "host_us": ("host us", ".0f"),
    "tflops": ("TFLOP/s", ".3g"),
    "peak_mib": ("peak MiB", ".0f"),
    "vs_best_peer": ("vs best peer", ".2f"),
    "vs_copy": ("vs copy", ".2f"),
}


def bench(
    context: typer.Context,
    workloads: Annotated[
        list[str] | None, typer.Argument(help="Names of workloads. By default all of them.")
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(help="A comma list of: dispatcher, backends, peers, or their names."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs per contender.")] = 15,
    as_json: common.Json = False,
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
        chosen = _named(workloads or ([] if seqlen else list(shipped_workloads())), device)
        if seqlen is not None:
            shape["dtype"] = dtype_name(common.parse_dtype(dtype))
            if (padded or prefix_docs) and seqlen_kv not in (None, seqlen):
                raise ValueError("--padded and --prefix-docs need as many keys as queries")
            if prefix_docs > seqlen:
                raise ValueError(f"--prefix-docs is {prefix_docs}; expected at most {seqlen}")
            if (page_size or fp8) and (padded or prefix_docs or bias or not inference):
                raise ValueError("--page-size and --fp8 need --inference, and no padding or mask")
            if padded:
                shape["lengths"] = [seqlen - seqlen * n // (2 * batch) for n in range(batch)]
            chosen.append(Workload(name="custom", train=not inference, **shape))
            if heads % (kv_heads or heads):
                raise ValueError(f"--kv-heads is {kv_heads}; expected a divisor of {heads}")

    warnings.simplefilter("ignore", SlowPathWarning)  # the table says as much
    console, records, failed, timed = common.console(), [], False, False
    if not as_json:
        scaled = ", named workloads scaled down" if device.type == "cpu" else ""
        console.print(f"On {platform}{scaled}. Total is forward plus backward, if it trains.\n")
    for number, workload in enumerate(chosen):
        try:
            results = _run_with_progress(workload, contenders, device, repeats, number, len(chosen))
        except torch.OutOfMemoryError:
            note = "out of memory: the check needs the fp64 scores of one head, several times over"
            results = [Result(DISPATCHER, "error", note)]
        failed |= any(result.is_our_failure for result in results)
        timed |= any(result.status == "ok" for result in results)
        records.append({"workload": workload.model_dump(), "results": list(map(asdict, results))})
        if not as_json:
            console.print(_table(workload, results))
    if as_json:
        common.print_json({"platform": common.platform_record(platform), "workloads": records})
    if failed or not timed:
        raise typer.Exit(common.FAILED)


def _contenders(only: str | None) -> list[str]:
    names = [word.strip().lower() for word in (only or "").split(",") if word.strip()]
    everyone = DISPATCHER, *registry.names(), *PEERS
    groups = {"backends": registry.names(), "peers": tuple(PEERS), **registry.FAMILIES}
    groups |= {alias: groups[family] for alias, family in registry.ALIASES.items()}
    for name in names:
        check_choice("--only", name, (*everyone, *groups))
    wanted = {member for name in names for member in groups.get(name, (name,))}
    return [name for name in everyone if name in wanted or not names]


def _refuse_stray_flags(context: Any, names: list[str]) -> None:
    for name in names:
        if context.get_parameter_source(name).name == "COMMANDLINE":
            raise ValueError(f"the flag for {name} describes your own shape: add --seqlen")


def _named(names: list[str], device: torch.device) -> list[Workload]:
    shipped = shipped_workloads()
    for name in names:
        check_choice("the workload", name, shipped)
    return [
        shipped[name].scaled_down() if device.type == "cpu" else shipped[name] for name in names
    ]


def _run_with_progress(
    workload: Workload,
    contenders: list[str],
    device: torch.device,
    repeats: int,
    done: int,
    of: int,
) -> list[Result]:
    with common.progress() as progress:
        if progress.disable:
            typer.echo(f"{done + 1}/{of} {workload.name}", err=True)
        task = progress.add_task(workload.name, total=of, completed=done)
        return run_workload(
            workload,
            contenders,
            device,
            repeats,
            lambda stage: progress.update(task, description=f"{workload.name}: {stage}"),
        )


def _table(workload: Workload, results: list[Result]) -> Table:
    rows, keys = workload.rows
    sizes = f"b={workload.batch} sq={rows} skv={keys} h={workload.heads} d={workload.head_dim}"
    table = common.new_table(f"{workload.name} ({workload.dtype} {sizes})", "contender")
    columns = {name: x for name, x in _COLUMNS.items() if name != "vs_copy" or workload.is_decoding}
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
