"""Running a function in several real processes that form a group."""

import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from filelock import FileLock
from torch.distributed.device_mesh import init_device_mesh

# A server that has done the imports forks in no time, but no fork survives CUDA.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_CONTEXT.set_forkserver_preload(["attn_dispatch.testing.conformance", "torch.distributed.fsdp"])
MODES = ("p2p", "all_gather", "a2a", "a2a+p2p")
_GROUPS_AT_ONCE = 8


def on_ranks(count, function, *arguments, backend="gloo", timeout=300):
    """Each rank's result. The first failure is raised."""
    with (
        _turn_on_the_gpu(),
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(count, _CONTEXT) as pool,
    ):
        setup = count, f"file://{folder}/store", backend, timeout
        futures = [pool.submit(_run, rank, *setup, function, arguments) for rank in range(count)]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]


def _turn_on_the_gpu():
    """Each rank has its own CUDA context, and those of 16 groups at once would fill an H100."""
    if "PYTEST_XDIST_WORKER" not in os.environ or not torch.cuda.is_available():
        return nullcontext()
    place = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % _GROUPS_AT_ONCE
    name = f"attn-dispatch-ranks-{os.environ['PYTEST_XDIST_TESTRUNUID']}-{place}.lock"
    return FileLock(os.path.join(tempfile.gettempdir(), name))


def join_group(rank, count, store, backend="gloo", timeout=300):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    patience = timedelta(seconds=timeout)
    dist.init_process_group(backend, store, patience, world_size=count, rank=rank)


def _run(rank, count, store, backend, timeout, function, arguments):
    join_group(rank, count, store, backend, timeout)
    try:
        result = function(*arguments)
    except BaseException:
        # A rank that fails must not leave the others waiting for the timeout.
        traceback.print_exc()
        os._exit(1)
    if count > 1:
        dist.barrier()
    dist.destroy_process_group()
    return result


def cp_groups():
    """A `cp_group` of all ranks for each mode. With 2 or 3, one level of a2a+p2p is a lone rank."""
    count = dist.get_world_size()
    sharing_heads = 1 if count % 2 else 2
    mesh = init_device_mesh("cpu", (count // sharing_heads, sharing_heads))
    return dict.fromkeys(MODES, dist.group.WORLD) | {"a2a+p2p": mesh}
