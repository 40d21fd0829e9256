"""From a sweep of timings to shipped routes."""

import math
import os
import time
import tomllib
from dataclasses import replace
from itertools import chain, permutations
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from attn_dispatch import Platform
from attn_dispatch.bench.routing import calls, search, sweep, table, tasks, worker
from attn_dispatch.bench.routing.__main__ import app
from attn_dispatch.bench.routing.estimates import estimated, untimed_calls
from attn_dispatch.bench.routing.models import ANY, MODELS
from attn_dispatch.bench.routing.search import Costs, Fitted, fit
from attn_dispatch.bench.tuning import subject_of
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.dispatch.tuning.measure import Trial
from attn_dispatch.selection.conditions import written
from attn_dispatch.selection.routing import Routing
from attn_dispatch.selection.traits import traits_of
from tests.support import ROOT

CONFIGS = ROOT / "configs"
SWEEP = CONFIGS / "sweeps" / "h100.csv"
H100 = Platform.named("h100")
CPU = torch.device("cpu")


def timed_by(rule, kinds):
    """Calls on which Triton takes 100 microseconds, and FA4 what `rule` says."""
    rows = [row for row in untimed_calls(kinds, H100, [ANY]) if "flash4 forward" in row]
    traits = ({trait: row[trait] for trait in calls.TRAITS} for row in rows)
    return [row | {"triton forward": 100.0, "flash4 forward": rule(row)} for row in traits]


def test_the_fit_finds_the_rule_behind_the_times():
    def rule(row):
        return 150.0 if row["head_dim"] <= 64 and row["keys_per_query"] < 1024 else 70.0

    special, default = fit(timed_by(rule, range(60)), "forward")
    assert written(special.when) == {"head_dim": {"max": 64}, "keys_per_query": {"max": 1023}}
    assert (special.order, default) == (("triton",), Fitted({}, ("flash4", "triton")))


def test_a_saving_too_small_gets_no_route():
    even = 100 / math.exp(search._SLOW_START_HANDICAP)
    rows = timed_by(lambda row: even + 0.02 if row["head_dim"] <= 64 else 70.0, range(30))
    assert fit(rows, "forward") == [Fitted({}, ("flash4", "triton"))]


def test_a_backend_that_is_slow_to_start_must_be_clearly_faster():
    rows = timed_by(lambda _row: 98.0, range(30))
    assert fit(rows, "forward") == [Fitted({}, ("triton", "flash4"))]


def test_estimates_follow_a_trend_and_only_for_passes_that_can_run():
    timed = timed_by(lambda row: 800 * row["head_dim"] ** -0.5, range(80))
    untimed = untimed_calls(range(80, 100), H100, [ANY])
    for wanted, row in zip(untimed, estimated(untimed, timed), strict=True):
        assert ("flash4 forward" in row) == ("flash4 forward" in wanted)
        assert "cudnn_torch forward" not in row
        if "flash4 forward" in row:
            assert row["flash4 forward"] == pytest.approx(8 * row["head_dim"] ** -0.5, rel=0.15)


def test_the_fit_is_right_with_the_extras_and_without():
    """FA4 is fastest on wide heads, and otherwise `hopper` is if the keys are many."""
    rows = timed_by(lambda row: 30.0 if row["head_dim"] > 64 else 300.0, range(60))
    for row in rows:
        row["hopper forward"] = 60.0 if row["keys_per_query"] >= 1024 else 150.0
    assert Costs(rows, "forward").regrets(fit(rows, "forward")).max() == 0


def test_the_last_route_is_the_best_of_all_orders():
    costs = Costs(table.read(SWEEP), "backward")
    weights = torch.rand(len(search.MISSING), len(costs.rows))

    def total(route):
        return float((costs.regrets([route]) * weights).sum())

    least = min(total(Fitted({}, order)) for order in permutations(costs.of_backend))
    assert total(search._Defaults(costs).best(weights)) == pytest.approx(least)


@pytest.mark.parametrize("model", MODELS)
def test_a_drawn_call_has_the_traits_that_its_tensors_would_give(model, monkeypatch):
    monkeypatch.setattr(calls, "_FLOPS", (2**26, 2**28) if model == ANY else (2**28, 2**32))
    for number in range(25 if model == ANY else 5):
        kind, (workload, *_) = calls.drawn(number, model)
        subject = subject_of(workload.checked(), CPU, kind.extra == "deterministic")
        params = replace(subject.outline.params, varying_seqlens=False)
        assert traits_of(calls.params_of(kind, workload)) == traits_of(params)


def test_even_a_short_sweep_is_broad():
    drawn = [*chain.from_iterable(calls.drawn_kinds(range(70)))]
    rows = [call.row() for call in drawn]
    assert {row["model"] for row in rows} == MODELS.keys()
    assert {row["head_dim"] for row in rows} >= {64, 72, 80, 96, 128, 256}
    assert any(row["seqlen_q"] >= 4096 and row["keys_per_query"] <= 128 for row in rows)
    short_windows = {row["mask"] for row in rows if row["keys_per_query"] <= 256}
    assert short_windows >= {"window", "causal_window"}
    odd = {kind.model for kind, x in drawn if not x.causal and x.seqlen > 1 and x.seqlen % 64}
    assert odd >= {"vision", "audio", "diffusion", "cross"}


def test_no_drawn_call_is_one_of_the_benchmark():
    def sizes(x):
        return x.batch, x.rows, x.heads, x.head_dim, x.dtype

    entries = tomllib.loads((CONFIGS / "workloads.toml").read_text()).items()
    benchmarks = {sizes(Workload(name=name, **fields)) for name, fields in entries}
    drawn = chain.from_iterable(calls.drawn_kinds(range(400)))
    assert benchmarks.isdisjoint(sizes(call.workload) for call in drawn)


def test_the_stored_sweep_has_the_calls_that_are_drawn_today():
    rows = table.read(SWEEP)
    kinds = calls.drawn_kinds(range(40), {row["model"] for row in rows})
    drawn = [call.row() for call in chain.from_iterable(kinds)]
    stored = [{column: row[column] for column in drawn[0]} for row in rows if row["kind"] < 40]
    assert stored
    assert all(row in drawn for row in stored)


def test_a_row_that_was_cut_short_is_left_out(tmp_path):
    path, rows = tmp_path / "cut.csv", table.read(SWEEP)[:3]
    table.start(path)
    for row in rows:
        table.append(path, row)
    assert table.read(path) == rows
    path.write_text(path.read_text()[:-9])
    assert table.read(path) == rows[:2]


def test_a_sweep_times_each_pass_in_other_processes(monkeypatch, tmp_path):
    monkeypatch.setattr(calls, "_FLOPS", (2**24, 2**26))
    kinds = [[calls.Drawn(kind, sized[0])] for kind, sized in [calls.drawn(1), local_kind()]]
    sweep.sweep(tmp_path / "cpu.csv", kinds, CPU, jobs=2)
    rows = table.read(tmp_path / "cpu.csv")
    assert {row["model"] for row in rows} == {ANY, "audio"}
    assert all(row[f"flash_torch {which}"] > 0 for row in rows for which in calls.PASSES)


def local_kind():
    kinds = (calls.drawn(number, "audio") for number in range(100))
    return next(x for x in kinds if x[0].mask == "local" and x[0].train)


def test_a_worker_outlasts_an_error_and_is_replaced_after_a_crash_or_a_hang(monkeypatch):
    one, never = worker.Worker(CPU), lambda: False
    try:
        first = one.run(never, act, "answer")
        with pytest.raises(worker.TaskError, match="KeyError"):
            one.run(never, act, "no such act")
        assert one.run(never, act, "answer") == first
        with pytest.raises(worker.WorkerLostError, match="died"):
            one.run(never, act, "crash")
        second = one.run(never, act, "answer")
        monkeypatch.setattr(worker, "_PATIENCE_SECONDS", 1.0)
        with pytest.raises(worker.WorkerLostError, match="no answer"):
            one.run(never, act, "hang")
        with pytest.raises(ProcessLookupError):
            os.kill(second, 0)
        with pytest.raises(worker.OutOfTimeError):
            one.run(lambda: True, act, "hang")
    finally:
        one.stop()


def act(_device, what):
    acts = {"answer": os.getpid, "crash": lambda: os._exit(1), "hang": lambda: time.sleep(99)}
    return acts[what]()


def test_an_error_that_breaks_the_gpus_context_loses_the_worker(monkeypatch):
    def broken(_device):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(worker, "_release", broken)
    assert isinstance(worker._answer(CPU, act, ("answer",)), worker.WorkerLostError)


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in for the workers and the clock. `gpu.fault` says what goes wrong in a rehearsal."""
    gpu = SimpleNamespace(now=0.0, fault=lambda _call, _name: "", at_work=0, rehearsals=[])

    class StandIn:
        def __init__(self, _device):
            self.rehearsed = set()

        def stop(self):
            self.rehearsed.clear()

        def run(self, _must_stop, task, call, *more):
            if task is tasks.backends_of:
                return ["triton", "hopper"]
            if task is tasks.time_all:
                assert self.rehearsed >= {(call, name) for name in more[0]}
                assert not gpu.at_work
                gpu.now += 0.3
                return [Trial(name, 1.0, 2.0 if call.kind.train else None) for name in more[0]]
            gpu.at_work += 1
            try:
                time.sleep(0.0001)
                gpu.now += 0.5
                gpu.rehearsals.append((call, *more))
                fault = gpu.fault(call, more[0])
            except worker.WorkerLostError:
                self.stop()
                raise
            finally:
                gpu.at_work -= 1
            self.rehearsed.add((call, more[0]))
            return Trial(more[0], fault=fault)

    monkeypatch.setattr(sweep, "Worker", StandIn)
    monkeypatch.setattr(sweep, "time", SimpleNamespace(monotonic=lambda: gpu.now))
    return gpu


def swept(tmp_path, kinds, **options):
    sweep.sweep(tmp_path / "sweep.csv", calls.drawn_kinds(range(kinds)), CPU, **options)
    return table.read(tmp_path / "sweep.csv")


def test_each_call_is_timed_once_and_each_backend_is_checked_once_per_kind(gpu, tmp_path):
    rows, kinds = swept(tmp_path, 40, jobs=3), [*filter(None, calls.drawn_kinds(range(40)))]
    drawn = [(call.kind.number, call.workload.name) for call in chain.from_iterable(kinds)]
    assert sorted((row["kind"], row["call"]) for row in rows) == sorted(drawn)
    checked = {(call, name) for call, name, checks in gpu.rehearsals if checks}
    assert checked == {(kind[0], name) for kind in kinds for name in ("triton", "hopper")}


def test_a_sweep_uses_its_time_and_ends_within_it(gpu, tmp_path):
    rows = swept(tmp_path, 1000, seconds=300, jobs=3)
    assert 270 < gpu.now <= 300
    assert len(rows) == sum(name == "hopper" for _, name, _ in gpu.rehearsals)


def test_a_sweep_that_is_interrupted_keeps_its_earlier_rounds(gpu, tmp_path):
    def fault(_call, _name):
        if gpu.now > 150:
            raise KeyboardInterrupt
        return ""

    gpu.fault = fault
    with pytest.raises(KeyboardInterrupt):
        swept(tmp_path, 1000, jobs=3)
    assert len(table.read(tmp_path / "sweep.csv")) > 70


@pytest.mark.parametrize("fault", ["wrong dk", "refused: too wide", "crash"])
def test_one_backends_fault_costs_no_other_its_times(gpu, tmp_path, fault):
    def on_wide_heads(call, name):
        if name != "hopper" or call.kind.head_dim <= 128:
            return ""
        if fault == "crash":
            raise worker.WorkerLostError(fault)
        return fault

    gpu.fault = on_wide_heads
    rows = swept(tmp_path, 60, jobs=2)
    assert len(rows) == sum(map(len, calls.drawn_kinds(range(60))))
    for row in rows:
        assert "triton forward" in row
        assert ("hopper forward" in row) == (row["head_dim"] <= 128)
        assert ("failed" in row) == (row["head_dim"] > 128 and "refused" not in fault)


def test_the_commands_lead_from_a_sweep_to_routes_and_report_failures(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    gpu.fault = lambda call, name: "wrong dk" * (name == "triton" and call.kind.number == 2)
    path, runner = str(tmp_path / "sweep.csv"), CliRunner()
    result = runner.invoke(app, ["sweep", path, "--seconds", "120", "--jobs", "2"])
    assert (result.exit_code, "triton failed on" in result.stdout) == (0, True)
    result = runner.invoke(app, ["fit", path, "h100", "--kinds", "14"])
    assert "hopper" in Routing.model_validate(tomllib.loads(result.stdout)).routes[-1].forward
    assert "triton failed on" in result.stderr
    result = runner.invoke(app, ["check", path, "h100", "--kinds", "14"])
    assert "backward, without hopper: 1.000" in result.stdout


def test_a_sweep_with_too_few_rows_is_refused(tmp_path):
    table.start(tmp_path / "empty.csv")
    assert CliRunner().invoke(app, ["fit", str(tmp_path / "empty.csv"), "h100"]).exit_code == 2


def test_the_command_prints_a_routing_file():
    result = CliRunner().invoke(app, ["fit", str(SWEEP), "h100", "--kinds", "10"])
    routing = Routing.model_validate(tomllib.loads(result.stdout))
    assert written(routing.when) == {"device": "cuda", "sm": 90}
    assert "triton" in routing.routes[-1].forward


@pytest.mark.parametrize("which", calls.PASSES)
def test_the_shipped_routes_are_near_the_best_on_the_stored_sweep(which):
    text = (CONFIGS / "routing" / "hopper_fitted.toml").read_text()
    routes = Routing.model_validate(tomllib.loads(text)).routes
    fitted = [Fitted(route.when, getattr(route, which) or ()) for route in routes]
    assert Costs(table.read(SWEEP), which).regrets(fitted).mean(1).exp().max() < 1.05
