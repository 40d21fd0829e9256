"""The vendors' adapters on a CPU, with the stand-ins of `vendor_kernels` for their kernels."""

import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module, util
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from attn_dispatch.backends import registry
from attn_dispatch.backends.adapters.additive import blocks
from attn_dispatch.backends.flash import flash_torch, torch_cuda
from attn_dispatch.core.recording import as_step
from tests.support import vendor_kernels

_PACKAGE = "attn_dispatch.backends"


@contextmanager
def adapter_on_cpu(name):
    """Have the registry load this backend's GPU adapter, around stand-ins."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with pytest.MonkeyPatch.context() as patch:
            backend, load = _INSTALL[name](patch, partial(_register, library)), registry.load
            patch.setattr(registry, "load", lambda x: backend if x == name else load(x))
            yield backend
    finally:
        library._destroy()


def _register(library, op, kernel):
    """Give an op a CPU kernel, so that PyTorch checks its arguments against the real schema."""
    schema = getattr(torch.ops.aten, op).default._schema.arguments

    def by_name(*values, **keywords):
        positional = {entry.name: x for entry, x in zip(schema, values, strict=False)}
        return _by_keywords(kernel)(
            **{x.name: x.default_value for x in schema} | positional | keywords
        )

    library.impl(op, by_name, "CPU")


def _by_keywords(kernel):
    return lambda **arguments: kernel(SimpleNamespace(**arguments))


def _private_copy(name):
    """Import a module without keeping it, so that no other test meets a fake library."""
    spec = util.spec_from_file_location(name, util.find_spec(f"{_PACKAGE}.{name}").origin)
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _flash_torch(patch, register):
    register("_flash_attention_forward", vendor_kernels.flash_attention_forward)
    register("_flash_attention_backward", vendor_kernels.flash_attention_backward)
    patch.setattr(flash_torch, "torch_cpu", torch_cuda)
    return flash_torch.BACKEND


def _flash2(patch, _register):
    kernels = {
        f"_flash_attn_{kind}{which}": _by_keywords(getattr(vendor_kernels, f"flash2_{which}"))
        for kind in ("", "varlen_")
        for which in ("forward", "backward")
    }
    patch.setitem(sys.modules, "flash_attn.flash_attn_interface", SimpleNamespace(**kernels))
    return _private_copy("flash.flash2").BACKEND


def _behind_a_cache(kernel):
    """Like FA4's entry points, it launches a kernel that it takes from its `compile_cache`."""

    def entry_point(**arguments):
        assert not any(x.requires_grad for x in arguments.values() if torch.is_tensor(x))
        entry_point.compile_cache.cache["key"](**arguments)

    entry_point.compile_cache = SimpleNamespace(cache={"key": _by_keywords(kernel)})
    return entry_point


def _flash4(patch, _register):
    interface = SimpleNamespace(
        _flash_attn_fwd=_behind_a_cache(vendor_kernels.flash4_forward),
        _flash_attn_bwd=_behind_a_cache(vendor_kernels.flash4_backward),
    )
    patch.setattr(f"{_PACKAGE}.flash.shared_name.import_flash4", lambda: interface)
    return _private_copy("flash.flash4").BACKEND


def _cudnn_torch(_patch, register):
    op = "_scaled_dot_product_cudnn_attention"
    register(op, vendor_kernels.cudnn_attention)
    register(f"{op}_backward", vendor_kernels.cudnn_attention_backward)
    return import_module(f"{_PACKAGE}.cudnn.cudnn_torch").BACKEND


def _cudnn_frontend(patch, _register):
    patch.setitem(sys.modules, "cudnn", MagicMock())
    graphs = _private_copy("cudnn.graphs")
    graphs.objection = lambda _problem: None
    graphs.execute = lambda problem, tensors: as_step(
        lambda **tensors: vendor_kernels.cudnn_graph(problem, tensors), **tensors
    )
    package = import_module(f"{_PACKAGE}.cudnn")
    patch.setitem(sys.modules, f"{_PACKAGE}.cudnn.graphs", graphs)
    patch.setattr(package, "graphs", graphs, raising=False)
    patch.setattr(package, "fp8", _private_copy("cudnn.fp8"), raising=False)
    patch.setattr(torch.cuda, "current_device", lambda: 0)
    return _private_copy("cudnn.cudnn_frontend").BACKEND


def _sdpa_torch(patch, register):
    register("_efficient_attention_forward", vendor_kernels.efficient_attention_forward)
    register("_efficient_attention_backward", vendor_kernels.efficient_attention_backward)
    patch.setattr(blocks, "can_read_lengths", lambda _call: False)
    return import_module(f"{_PACKAGE}.sdpa.sdpa_torch").BACKEND


_INSTALL = {
    "flash_torch": _flash_torch,
    "flash2": _flash2,
    "flash4": _flash4,
    "cudnn_torch": _cudnn_torch,
    "cudnn_frontend": _cudnn_frontend,
    "sdpa_torch": _sdpa_torch,
}
