"""What a rehearsal found."""

import re
from dataclasses import dataclass
from typing import Self

from vllm_ds4_overlay.base.log import plugin_lines
from vllm_ds4_overlay.lab.rehearsal.journal import Journal

_KV_TOKENS = re.compile(r"KV cache size: ([\d,]+) tokens")


@dataclass(frozen=True, order=True)
class RankMemory:
    """vLLM's own measurements. It makes none of the last two beside a KV cache of a fixed size."""

    rank: int
    budget_bytes: int
    weight_bytes: int
    other_bytes: int | None  # workspaces, buffers and the graphs' tensors
    activation_bytes: int | None


@dataclass(frozen=True)
class Step:
    """What the first rank launched in one step, with its sampling and drafting."""

    kind: str  # prefill or decode
    requests: int
    tokens: int
    kernels: int
    our_all_reduces: int
    nccl_all_reduces: int
    graphs: int


@dataclass(frozen=True)
class RehearsalReport:
    error: str | None
    cause: str | None  # where it was raised, or what the null GPU refused
    phase: str  # the last that was reached
    plan: list[str]  # the plugin's own lines in the log
    memory: list[RankMemory]
    kv_tokens: int | None
    steps: list[Step]  # one of each kind and size
    unknown_calls: list[str]  # they return no data, and were let pass
    unanswered_calls: list[str]  # they would return data, and failed
    compiled: list[str]

    @property
    def starts(self) -> bool:
        return self.error is None

    @classmethod
    def of(cls, journal: Journal, log: str, error: str | None, cause: str | None) -> Self:
        unanswered, refused = sorted(set(journal.texts("unanswered"))), journal.texts("refused")
        # A library may swallow either, and then take a path that it would not take on a GPU.
        if refused:
            error, cause = error or "a CUDA call was refused", refused[0]
        if unanswered:
            why = f"the null GPU cannot answer {', '.join(unanswered)}"
            error, cause = error or "a CUDA call that returns data is not known", why
        if not error and (step := _first_unequal_step(journal)) is not None:
            error = "the ranks made different collective calls, so real ones would hang"
            cause = f"their calls first differ {f'in step {step}' if step else 'in the start-up'}"
        # A request's last step drafts nothing, so the fullest step of each size stands for it.
        ran = sorted(journal.events("step"), key=lambda step: step["kernels"])
        steps = {(step["kind"], step["requests"], step["tokens"]): Step(**step) for step in ran}
        tokens = _KV_TOKENS.findall(log)
        return cls(
            error,
            cause,
            phase=list(dict.fromkeys(journal.texts("phase")))[-1],
            plan=plugin_lines(log),
            memory=sorted(RankMemory(**facts) for facts in journal.events("memory")),
            kv_tokens=int(tokens[-1].replace(",", "")) if tokens else None,
            steps=[steps[key] for key in sorted(steps)],
            unknown_calls=sorted(set(journal.texts("unknown"))),
            unanswered_calls=unanswered,
            compiled=journal.texts("compiled"),
        )


def _first_unequal_step(journal: Journal) -> int | None:
    """Each rank notes a checksum of its collectives so far before every step."""
    first: dict[tuple[int, int], object] = {}
    for noted in journal.events("collectives"):
        where, checksum = (noted["group"], noted["step"]), noted["checksum"]
        if first.setdefault(where, checksum) != checksum:
            return noted["step"]
    return None
