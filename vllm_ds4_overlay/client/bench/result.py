"""The result file."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, computed_field

from vllm_ds4_overlay.client.metrics import Acceptance
from vllm_ds4_overlay.client.records import Record

Kind = Literal["decode", "prefill", "tg", "coding"]
Rule = Literal["cached", "outlier", "burst", "failed", "restarted", "compiled", "client", "method"]

# Each is a field of Sample and of Cell. Rates end in `tok_s`; the others are better when lower.
FIGURES = {
    "decode_tok_s": "decode tok/s",
    "per_user_tok_s": "per user tok/s",
    "itl_ms": "ITL ms",
    "gap_p99_ms": "p99 gap ms",
    "prefill_tok_s": "prefill tok/s",
    "ttft_s": "TTFT s",
}


class Rejection(Record):
    rule: Rule
    reason: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.reason}"


class Sample(Record):
    """One request, or one window of sustained decode."""

    context: NonNegativeInt
    concurrency: NonNegativeInt = 1
    at_s: float | None = None  # since the run began
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    events: int | None = None
    decode_tok_s: NonNegativeFloat | None = None
    per_user_tok_s: NonNegativeFloat | None = None
    itl_ms: NonNegativeFloat | None = None
    gap_p99_ms: NonNegativeFloat | None = None
    prefill_tok_s: NonNegativeFloat | None = None
    ttft_s: NonNegativeFloat | None = None
    active_streams: float | None = None
    largest_queue: int | None = None
    capacity_limited: bool = False
    client_cpu: float | None = None  # of one core
    gpu_power_w: list[float] | None = None
    draft_acceptance: Acceptance | None = None
    rejected: list[Rejection] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)

    def reject(self, rule: Rule, reason: str) -> None:
        self.rejected.append(Rejection(rule=rule, reason=reason))


class Spread(Record):
    median: NonNegativeFloat
    min: NonNegativeFloat
    max: NonNegativeFloat
    mean: float | None = None
    stdev: float | None = None
    samples: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        if not values:
            return None
        return cls(
            median=statistics.median(values),
            min=min(values),
            max=max(values),
            mean=statistics.fmean(values),
            stdev=statistics.pstdev(values),
            samples=len(values),
        )


class Cell(Record):
    """One context and concurrency. Figures are of accepted samples; a rejected one marks it."""

    context: NonNegativeInt
    concurrency: NonNegativeInt
    decode_tok_s: Spread | None = None
    per_user_tok_s: Spread | None = None
    itl_ms: Spread | None = None
    gap_p99_ms: Spread | None = None
    prefill_tok_s: Spread | None = None
    ttft_s: Spread | None = None
    capacity_limited: bool = False
    draft_acceptance: Acceptance | None = None
    rejected: list[Rejection] = Field(default_factory=list)
    samples: list[Sample] = Field(default_factory=list)

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        accepted = [sample for sample in samples if not sample.rejected]
        figures: dict[str, Any] = {
            name: Spread.of([v for s in accepted if (v := getattr(s, name)) is not None])
            for name in FIGURES
        }
        return cls(
            context=samples[0].context,
            concurrency=samples[0].concurrency,
            capacity_limited=any(sample.capacity_limited for sample in samples),
            draft_acceptance=Acceptance.total([a for s in accepted if (a := s.draft_acceptance)]),
            rejected=[rejection for sample in samples for rejection in sample.rejected],
            samples=list(samples),
            **figures,
        )


def cells_of(samples: Iterable[Sample]) -> list[Cell]:
    groups: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.context, sample.concurrency), []).append(sample)
    return [Cell.of(group) for _, group in sorted(groups.items())]


class Result(Record):
    format: Literal["vllm-ds4-bench"] = "vllm-ds4-bench"
    version: Literal[1] = 1
    kind: Kind
    started: str
    complete: bool = False
    settings: dict[str, Any] = Field(default_factory=dict)  # what the client did
    server: dict[str, Any] = Field(default_factory=dict)  # what is known of it and its host
    rejected: list[Rejection] = Field(default_factory=list)  # reasons that void every cell
    notes: list[str] = Field(default_factory=list)
    warmup: list[Sample] = Field(default_factory=list)
    cells: list[Cell] = Field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def valid(self) -> bool:
        return self.complete and not self.rejected and not any(c.rejected for c in self.cells)

    def as_json(self) -> str:
        return self.model_dump_json(indent=1, exclude_none=True)
