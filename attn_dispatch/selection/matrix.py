"""The capability matrix, and the one checker that reads it. What is not declared is refused."""

import tomllib
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Literal

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, Field, field_validator

from attn_dispatch.backends import registry
from attn_dispatch.selection.conditions import Condition, Record, check_device, holds
from attn_dispatch.selection.decision import Reason
from attn_dispatch.selection.platform import INTERPRETER, Platform
from attn_dispatch.selection.traits import FEATURES, Facts

Versions = dict[str, Annotated[str, AfterValidator(lambda spec: str(SpecifierSet(spec)))]]

DECLARED = ("qkv_dtype", "qkv_format", "sequences", "mask", "diagonal", "heads")
SIZES = ("head_dim_qk", "head_dim_v", "batch_size", "num_heads")
_INTERPRETER_IS_OFF = (
    "it needs a GPU. To test it on a CPU, set TRITON_INTERPRET=1 for Triton's slow interpreter"
)


class Limit(Record):
    """A combination that is refused though each of its parts is supported."""

    name: str
    reason: str
    when: Condition
    versions: Versions = Field(default_factory=dict)
    """The library versions that have the limit. By default all do."""

    def reason_for(self, facts: Facts) -> Reason:
        asked = {field: facts[field] for field in self.when}
        return Reason(self.name, asked, "any other combination", self.reason)


class Support(Record):
    """The calls that a backend supports on one kind of device."""

    libraries: Versions
    torch_kernel: Literal["flash", "cudnn"] | None = None
    """The PyTorch kernel that the backend calls, which a build may lack and a user may swap."""
    features: tuple[str, ...]
    supports: Condition
    limits: tuple[Limit, ...] = ()

    @field_validator("features")
    @classmethod
    def _known(cls, features: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := set(features) - set(FEATURES):
            raise ValueError(f"unknown features {sorted(unknown)}; expected {', '.join(FEATURES)}")
        return features

    @field_validator("supports")
    @classmethod
    def _complete(cls, supports: Condition) -> Condition:
        if missing := [field for field in (*DECLARED, *SIZES) if field not in supports]:
            raise ValueError(f"does not declare {', '.join(missing)}")
        return supports


class Capabilities(Record):
    summary: str
    install: str
    nan_safe_padding: bool
    """Whether NaN in padded rows stays out of the results."""
    rounds_to_fp8: bool = False
    """Whether, with FP8 queries, the weights and the output are rounded to FP8 too."""
    slow_start: bool = False
    """Whether the backend's import and its first call of each kind take many seconds."""
    plan_per_shape: bool = False
    """Whether each new length costs a build, which a timing of one length does not show."""
    devices: dict[str, Support]
    """The support on each device, keyed by `Platform.device` or "any"."""

    @field_validator("devices")
    @classmethod
    def _known(cls, devices: dict[str, Support]) -> dict[str, Support]:
        for name in devices.keys() - {"any"}:
            check_device(name)
        return devices

    def on(self, platform: Platform) -> Support | None:
        return self.devices.get(platform.device) or self.devices.get("any")


@cache
def capabilities(backend: str) -> Capabilities:
    try:
        return Capabilities.model_validate(tomllib.loads(registry.read_capabilities(backend)))
    except Exception as error:  # another package's fault must not take the other backends down
        if backend in registry.BUILT_IN:
            raise
        summary = f"its capabilities cannot be read: {type(error).__name__}: {error}"
        return Capabilities(summary=summary, install="", nan_safe_padding=False, devices={})


def platform_objections(backend: str, platform: Platform) -> Iterator[Reason]:
    """Yield the reasons why a backend can serve no call at all on this platform."""
    entry = capabilities(backend)
    support = entry.on(platform)
    if support is None:
        note = "" if entry.devices else entry.summary
        yield Reason("device", platform.device, tuple(entry.devices), note)
        return
    if platform.sm not in support.supports.get("sm", (platform.sm,)):
        yield Reason("sm", platform.sm, support.supports["sm"])
    for kernel, reason in platform.absent_kernels:
        if kernel == support.torch_kernel:
            yield Reason("torch_kernel", kernel, "PyTorch's own kernel", reason)
    for library, wanted in support.libraries.items():
        version = platform.version(library)
        if version is None or not _matches(version, wanted):
            found = "is not present" if version is None else f"is {version}, not {wanted}"
            note = f"{library} {found} ({entry.install})"
            if library == INTERPRETER and _matches(platform.version("triton") or "0", wanted):
                note = _INTERPRETER_IS_OFF
            yield Reason(library, version, wanted, note)


def call_objections(backend: str, facts: Facts, platform: Platform) -> Iterator[Reason]:
    support = capabilities(backend).on(platform)
    if support is None:
        return
    for field, allowed in support.supports.items():
        if field != "sm" and facts[field] not in allowed:
            yield Reason(field, facts[field], allowed)
    kv_dtypes = support.supports["qkv_dtype"]
    if facts["kv_dtype"] != facts["qkv_dtype"] and facts["kv_dtype"] not in kv_dtypes:
        yield Reason("kv_dtype", facts["kv_dtype"], kv_dtypes)
    for feature in FEATURES:
        if facts[feature] and feature not in support.features:
            yield Reason(feature, True, (False,))
    for limit in support.limits:
        if holds(limit.when, facts) and has_limit(limit, platform):
            yield limit.reason_for(facts)


def has_limit(limit: Limit, platform: Platform) -> bool:
    """Tell whether the platform's GPU and library versions have this limit."""
    versions = ((platform.version(library), spec) for library, spec in limit.versions.items())
    affected = all(version is None or _matches(version, spec) for version, spec in versions)
    return affected and platform.sm in limit.when.get("sm", (platform.sm,))


def _matches(version: str, specifier: str) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)
