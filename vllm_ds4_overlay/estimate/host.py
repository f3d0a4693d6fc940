"""The host memory that a model's ranks pin for tables which stay off the GPU."""

from dataclasses import dataclass

from vllm_ds4_overlay.base.units import format_bytes
from vllm_ds4_overlay.estimate.architectures import MEMORY_RULES
from vllm_ds4_overlay.models.base import Model

HUGE_PAGES_FLAG = "--engram-config.use_thp true"


@dataclass(frozen=True)
class HostTables:
    """In bytes for each rank."""

    exact: tuple[int, ...]  # as on transparent huge pages
    pinned: tuple[int, ...]  # torch rounds each pinned allocation up to a power of two

    @classmethod
    def of(cls, model: Model, tp: int, layers: range | None = None) -> "HostTables":
        layers = range(model.layers) if layers is None else layers
        ranks = MEMORY_RULES[type(model)].host_tables(model, tp, layers)
        rounded = (sum(1 << (size - 1).bit_length() for size in rank if size) for rank in ranks)
        return cls(tuple(map(sum, ranks)), tuple(rounded))

    def describe(self) -> str | None:
        if not any(self.exact):
            return None
        return (
            f"The Engram tables pin {format_bytes(sum(self.pinned))} of host memory, or "
            f"{format_bytes(sum(self.exact))} with {HUGE_PAGES_FLAG}."
        )

    def shortage(self, ranks: range, available: int, huge_pages: bool) -> tuple[str, str] | None:
        """For the host of these ranks: what it lacks, and the fix."""
        exact, pinned = (
            sum(sizes[ranks.start : ranks.stop]) for sizes in (self.exact, self.pinned)
        )
        if (needed := exact if huge_pages else pinned) <= available:
            return None
        fault = (
            f"the Engram tables need {format_bytes(needed)} of host memory, and "
            f"{format_bytes(available)} is available"
        )
        if exact <= available:
            return fault, f"add {HUGE_PAGES_FLAG}, with which they take {format_bytes(exact)}"
        return fault, "free or add host memory"
