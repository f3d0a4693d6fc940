"""Rejects rates that the rest of the same run contradicts."""

import statistics
from collections.abc import Sequence

from vllm_ds4_overlay.bench.result import Cell, Kind, Sample, cells_of

# Real neighbours differ by up to a half, through draft acceptance; cached prompts by hundreds.
FACTOR = 3.0
# Below this, a request's fixed costs hide the prefill rate.
SATURATING_TOKENS = 4096


def judged(kind: Kind, samples: Sequence[Sample], references: Sequence[Sample] = ()) -> list[Cell]:
    """Judges copies, since a later sample can change the verdict on an earlier one.

    `references` are sound cold prefills from outside the result, such as the warm-up's.
    """
    samples = [sample.model_copy(update={"rejected": [*sample.rejected]}) for sample in samples]
    if kind == "prefill":
        _against_shorter_prompts(samples, references)
    for cell in cells_of(samples):
        _against_repeats(cell.samples, "prefill_tok_s" if kind == "prefill" else "decode_tok_s")
    if kind == "decode":
        _against_lighter_cells(samples)
    return cells_of(samples)


def _reject(sample: Sample, rate: float, usual: float, whose: str) -> None:
    sample.reject("outlier", f"{rate:,.1f} tok/s is out of line with {usual:,.1f} for {whose}")


def _against_repeats(samples: Sequence[Sample], figure: str) -> None:
    rates = [(s, getattr(s, figure)) for s in samples if not s.rejected and getattr(s, figure)]
    for sample, rate in rates:
        # Of two that disagree, the flattering one goes.
        usual = statistics.median_low(rate for _, rate in rates)
        if not usual / FACTOR <= rate <= usual * FACTOR:
            _reject(sample, rate, usual, "its repeats")


def _against_shorter_prompts(samples: Sequence[Sample], references: Sequence[Sample]) -> None:
    """Once a prompt fills the GPUs, a longer one is never much faster; and it never ends sooner."""
    for sample in sorted(samples, key=lambda sample: sample.context):
        if sample.rejected or not (sample.prefill_tok_s and sample.ttft_s):
            continue
        shorter = [s for s in (*samples, *references) if s.context < sample.context]
        sound = [(s, s.prefill_tok_s) for s in shorter if not s.rejected and s.prefill_tok_s]
        rates = [rate for s, rate in sound if s.context >= SATURATING_TOKENS]
        waits = [s.ttft_s for s, _ in sound if s.ttft_s]
        if rates and sample.prefill_tok_s > FACTOR * (usual := statistics.median(rates)):
            _reject(sample, sample.prefill_tok_s, usual, "shorter prompts")
        elif waits and sample.ttft_s * FACTOR < min(waits):
            reason = f"it took {sample.ttft_s:.3g} s, and shorter prompts took {min(waits):.3g} s"
            sample.reject("outlier", reason)


def _against_lighter_cells(samples: Sequence[Sample]) -> None:
    """More streams or more context never make each stream much faster."""
    for sample in sorted(samples, key=lambda sample: (sample.context, sample.concurrency)):
        lighter = [
            s.per_user_tok_s
            for s in samples
            if s.per_user_tok_s and not s.rejected
            if s.context <= sample.context and s.concurrency <= sample.concurrency
            if (s.context, s.concurrency) != (sample.context, sample.concurrency)
        ]
        rate = None if sample.rejected else sample.per_user_tok_s
        if lighter and rate and rate > FACTOR * max(lighter):
            _reject(sample, rate, max(lighter), "a stream in lighter cells")
