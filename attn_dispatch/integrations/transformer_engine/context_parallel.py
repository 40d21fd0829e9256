"""TransformerEngine's `set_context_parallel_group`, and the attributes that it leaves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attn_dispatch.integrations.transformer_engine.constants import CPLoadBalancingStrategy
from attn_dispatch.parallel.group import CPGroup


class _Given(NamedTuple):
    cp_group: CPGroup | None = None
    cp_global_ranks: Sequence[int] | None = None
    cp_stream: object = None
    cp_comm_type: str | None = "p2p"

    def __deepcopy__(self, _memo: object) -> "_Given":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A group of several ranks refuses to be pickled, and one of a single rank does nothing.
        return _Given, (None, None, None, self.cp_comm_type)


def _given(name: str) -> Any:
    def read(module: "ContextParallel") -> Any:
        return getattr(module._context_arguments, name)

    def write(module: "ContextParallel", value: Any) -> None:
        # The old group's ranks would not fit a new one.
        arguments = module._context_arguments._replace(**{"cp_global_ranks": None, name: value})
        ContextParallel.set_context_parallel_group(module, *arguments)

    return property(read, write)


class ContextParallel:
    """A mixin for the three attention modules. It must come before our own among the bases."""

    _context_arguments = _Given()
    cp_group = _given("cp_group")
    cp_global_ranks = _given("cp_global_ranks")
    cp_stream = _given("cp_stream")
    cp_comm_type = _given("cp_comm_type")

    def set_context_parallel_group(
        self,
        cp_group: CPGroup | None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str | None = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        """Treat later inputs as this rank's shard of each sequence. None turns that off."""
        if load_balancing_strategy is not CPLoadBalancingStrategy.DUAL_CHUNK_SWAP:
            raise ValueError(
                f"load_balancing_strategy is {load_balancing_strategy}; expected DUAL_CHUNK_SWAP, "
                "the order that attn_dispatch.parallel.Sharding makes"
            )
        arguments = _Given(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        super().set_context_parallel_group(*arguments)  # type: ignore[misc]
        self._context_arguments = arguments
