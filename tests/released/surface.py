"""The public names, signatures, flags and variables as data, and what a change breaks of them."""

import inspect
from importlib import import_module
from importlib.util import find_spec

import typer

from attn_dispatch.cli import app
from attn_dispatch.selection.settings import VARIABLES

TRANSFORMER_ENGINE = "attn_dispatch.integrations.transformer_engine"
MODULES = (
    "attn_dispatch",
    "attn_dispatch.backends",
    "attn_dispatch.integrations.flash_attn",
    "attn_dispatch.integrations.flash_attn.bert_padding",
    "attn_dispatch.integrations.flex_attention",
    TRANSFORMER_ENGINE,
    "attn_dispatch.integrations.transformers",
    "attn_dispatch.nn",
    "attn_dispatch.parallel",
    "attn_dispatch.recipes",
)
WITHIN_TRANSFORMER_ENGINE = tuple(
    f"{TRANSFORMER_ENGINE}.{name}"
    for name in (
        *("attention", "constants", "distributed", "fp8", "quantization"),
        *("attention.dot_product_attention", "attention.dot_product_attention.utils"),
        *("attention.inference", "attention.multi_head_attention", "attention.rope", "transformer"),
    )
)
MEGATRON = f"{TRANSFORMER_ENGINE}.megatron"
"""Megatron dictates its signatures, and megatron-core 0.16 does not import on torch 2.16."""
BENCHMARKS = ("growing", "host", "jvp", "layers", "models", "ring", "routing", "tile_sweep")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe():
    """Return {name: {parameter: facts}} for everything that a program may use."""
    surface = {}
    for module in map(import_module, MODULES + WITHIN_TRANSFORMER_ENGINE):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            surface[path] = parameters_of(value)
            if inspect.isclass(value):
                surface |= {f"{path}.{key}": each for key, each in _members(value).items()}
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        surface[f"attn-dispatch {name}".strip()] = _flags(command)
    commands = (f"attn_dispatch.bench.{name}" for name in BENCHMARKS)
    surface |= {f"python -m {name}": {} for name in commands if find_spec(name)}
    return surface | {f"${name}": {} for name in VARIABLES}


def parameters_of(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # a field, a property, or an exception's built-in constructor
        return {}
    described = {}
    for position, parameter in enumerate(parameters):
        kind, facts = parameter.kind.name, {}
        if kind.startswith("VAR"):
            described[kind] = {"default": "()"}
            continue
        if kind in _POSITIONAL:
            facts["position"] = position
        if kind != "POSITIONAL_ONLY":
            facts["keyword"] = True
        if parameter.default is not parameter.empty:
            is_function = inspect.isfunction(parameter.default)  # its repr holds an address
            facts["default"] = "a function" if is_function else repr(parameter.default)
        described[parameter.name] = facts
    return described


def breaks(old, new):
    """Yield each way in which a program written against `old` could fail with `new`."""
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for parameter, facts in parameters.items():
            now = new[name].get(parameter)
            if now is None or not facts.items() <= now.items():
                yield f"{name}: {parameter} was {facts}, and is {now}"
        for parameter, facts in new[name].items():
            if parameter not in parameters and "default" not in facts:
                yield f"{name}: {parameter} is new and required"


def _members(cls):
    """Leave out what a class inherits from PyTorch or Python."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("attn_dispatch")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    public = sorted(name for name in names if not name.startswith("_"))
    return {name: parameters_of(getattr(cls, name, None)) for name in public}


def _flags(command):
    flags = {}
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    for parameter in command.params:
        facts = {} if parameter.required else {"default": str(parameter.default)}
        if parameter in arguments:
            flags[f"argument {arguments.index(parameter)}"] = facts
        else:
            facts["is_flag"] = parameter.is_flag
            flags |= dict.fromkeys(parameter.opts + parameter.secondary_opts, facts)
    return flags
