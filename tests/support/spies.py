"""Watching the passes that plans run, and changing what they are made from."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

from attn_dispatch.backends import Passes, registry
from attn_dispatch.backends.triton.rehearsal import rehearsed_kernels
from attn_dispatch.core.plan_cache import forget_plans
from attn_dispatch.core.recording import as_step
from attn_dispatch.dispatch.plan import Plan


@contextmanager
def replanned(target, name, *value, **options):
    """`patch.object` for something that a plan would keep, such as a backend or a tile size."""
    forget_plans()
    try:
        with patch.object(target, name, *value, **options) as new:
            yield new
    finally:
        forget_plans()


@contextmanager
def launches_of(*modules):
    """The names of the kernels that these modules launch from Python. A rehearsal launches none."""
    names, launch = [], modules[0].launch

    def noted(kernel, *arguments, **named):
        if rehearsed_kernels() is None:
            names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **named)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replanned(module, "launch", noted))
        yield names


@contextmanager
def passes_run():
    """The (backend, pass) of each run of a prepared pass, in order."""
    runs, load = [], registry.load

    def spy(name, which, run):
        def noted(*arguments):
            if rehearsed_kernels() is None:
                as_step(runs.append, (name, which))  # so that a replay notes its runs too
            return run(*arguments)

        return noted

    def spy_on_both(name, differentiable):
        def noted(call):
            out = spy(name, "forward", differentiable)(call)
            out.register_hook(lambda _grad: runs.append((name, "backward")))
            return out

        return differentiable and noted

    def prepare(name, call):
        passes = load(name).prepare(call) or Passes(*load(name)[:2])
        return passes._replace(
            forward=spy(name, "forward", passes.forward),
            backward=spy(name, "backward", passes.backward),
            differentiable=spy_on_both(name, passes.differentiable),
        )

    with replanned(registry, "load", lambda x: load(x)._replace(prepare=partial(prepare, x))):
        yield runs


@contextmanager
def on_forward(note):
    """Call `note(plan, call)` before each forward pass of a plan."""
    prepare = Plan._prepare_forward

    def spy(plan, run, call_of):
        def note_call(given):
            note(plan, call_of(given))

        def noted(given):
            as_step(note_call, given)  # so that a compiled op's replay notes its runs too
            return run(given)

        return run and noted

    def prepare_with_spies(plan, inputs):
        plan._forward_pass = spy(plan, prepare(plan, inputs), plan.form.call_of)
        plan._differentiable = spy(plan, plan._differentiable, lambda call: call)
        return plan._forward_pass

    with replanned(Plan, "_prepare_forward", prepare_with_spies):
        yield


def replace_passes(monkeypatch, name, **passes):
    """Give the named backend another `forward` or `backward`, until the test ends."""
    load = registry.load
    changed = load(name)._replace(**passes, prepare=lambda _call: None)
    monkeypatch.setattr(registry, "load", lambda x: changed if x == name else load(x))
    forget_plans()


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})
