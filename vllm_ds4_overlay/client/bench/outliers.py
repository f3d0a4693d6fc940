"""Rejects rates that the rest of the same run contradicts."""

import statistics
from collections.abc import Callable, Sequence

from vllm_ds4_overlay.client.bench.result import Cell, Kind, Sample, cells_of
from vllm_ds4_overlay.client.bench.tables import headline

# Real neighbours differ by up to a half, through draft acceptance; cached prompts by hundreds.
FACTOR = 3.0
# Below this, a request's fixed costs hide the prefill rate.
SATURATING_TOKENS = 4096
# Cached prompts can agree with each other too, but they get faster with length, or pass this rate.
_STEEPEST_RISE, FASTEST_PREFILL_TOK_S = 1.5, 100_000
_MOST_WITNESSES = 128


def checked_cells(
    kind: Kind, samples: Sequence[Sample], references: Sequence[Sample] = ()
) -> list[Cell]:
    """Groups samples into cells, and rejects outliers in copies: a later sample may clear one.

    `references` are sound cold prefills from outside the result, such as the warm-up's.
    """
    samples, references = _copies(samples), _copies(references)
    # The later rules trust the lighter cell, so one that stalled must go before them.
    if kind == "prefill":
        _outvote([*samples, *references], _prefill_contradicts, _is_cold_curve)
        _against_both_sides(samples)
        _against_shorter_prompts(samples, references)
    if kind == "decode":
        _outvote(samples, _decode_contradicts, lambda _: True)
    for cell in cells_of(samples):
        _against_repeats(cell.samples, headline(kind))
    if kind == "decode":
        _against_lighter_cells(samples)
    return cells_of(samples)


def _copies(samples: Sequence[Sample]) -> list[Sample]:
    return [sample.model_copy(update={"rejected": [*sample.rejected]}) for sample in samples]


def _witnesses(samples: Sequence[Sample]) -> list[Sample]:
    """The sound samples to judge by. A large run is thinned evenly, so that the work is linear."""
    sound = sorted((s for s in samples if not s.rejected), key=lambda s: (s.context, s.concurrency))
    count = min(len(sound), _MOST_WITNESSES)
    return [sound[n * len(sound) // count] for n in range(count)]


def _outvote(
    samples: Sequence[Sample],
    contradicts: Callable[[Sample, Sample], bool],
    credible: Callable[[Sequence[Sample]], bool],
) -> None:
    """Rejects a slow sample if more cells speak against it than samples speak for it.

    `contradicts(slow, fast)` says that both cannot be true.
    """
    sound = _witnesses(samples)
    for sample in [sample for sample in samples if not sample.rejected]:
        against = [other for other in sound if contradicts(sample, other)]
        num_cells = len({(other.context, other.concurrency) for other in against})
        if num_cells < 2 or not credible(against):
            continue
        if any(contradicts(a, b) for a in against for b in against):
            continue
        if num_cells > sum(all(contradicts(s, other) for other in against) for s in sound):
            rate = sample.prefill_tok_s or sample.per_user_tok_s or 0
            usual = statistics.median(s.prefill_tok_s or s.per_user_tok_s or 0 for s in against)
            _reject(sample, rate, usual, "the other cells")


def _prefill_contradicts(slow: Sample, fast: Sample) -> bool:
    if not (slow.prefill_tok_s and slow.ttft_s and fast.prefill_tok_s and fast.ttft_s):
        return False
    if fast.context <= slow.context:
        return False
    faster = slow.context >= SATURATING_TOKENS and fast.prefill_tok_s > FACTOR * slow.prefill_tok_s
    return faster or fast.ttft_s * FACTOR < slow.ttft_s


def _is_cold_curve(samples: Sequence[Sample]) -> bool:
    rates = [(s.context, s.prefill_tok_s or 0) for s in samples]
    return max(rate for _, rate in rates) < FASTEST_PREFILL_TOK_S and not any(
        SATURATING_TOKENS <= short < long and later > _STEEPEST_RISE * rate
        for short, rate in rates
        for long, later in rates
    )


def _is_lighter(light: Sample, heavy: Sample) -> bool:
    same = (light.context, light.concurrency) == (heavy.context, heavy.concurrency)
    return light.context <= heavy.context and light.concurrency <= heavy.concurrency and not same


def _decode_contradicts(slow: Sample, fast: Sample) -> bool:
    rate, other = slow.per_user_tok_s, fast.per_user_tok_s
    return bool(rate and other and other > FACTOR * rate and _is_lighter(slow, fast))


def _reject(sample: Sample, rate: float, usual: float, whose: str) -> None:
    sample.reject("outlier", f"{rate:,.1f} tok/s is out of line with {usual:,.1f} for {whose}")


def _against_repeats(samples: Sequence[Sample], figure: str) -> None:
    rates = [(s, getattr(s, figure)) for s in samples if not s.rejected and getattr(s, figure)]
    # Of two that disagree, the flattering one goes.
    usual = statistics.median_low([rate for _, rate in rates] or [0])
    for sample, rate in rates:
        if not usual / FACTOR <= rate <= usual * FACTOR:
            _reject(sample, rate, usual, "its repeats")


def _against_both_sides(samples: Sequence[Sample]) -> None:
    """Rejects a prefill that is far slower than both a shorter one and a longer one."""
    rates = [
        (s, s.prefill_tok_s)
        for s in samples
        if s.prefill_tok_s and not s.rejected and s.context >= SATURATING_TOKENS
    ]
    witnesses = _witnesses([sample for sample, _ in rates])
    for sample, rate in rates:
        faster = [s for s in witnesses if (s.prefill_tok_s or 0) > FACTOR * rate]
        contexts = [s.context for s in faster]
        if faster and min(contexts) < sample.context < max(contexts) and _is_cold_curve(faster):
            usual = statistics.median(s.prefill_tok_s or 0 for s in faster)
            _reject(sample, rate, usual, "shorter and longer prompts")


def _against_shorter_prompts(samples: Sequence[Sample], references: Sequence[Sample]) -> None:
    """Rejects a prompt that ends sooner than a shorter one, or outruns one that fills the GPUs."""
    witnesses = _witnesses([*samples, *references])
    for sample in sorted(samples, key=lambda sample: sample.context):
        if sample.rejected or not (sample.prefill_tok_s and sample.ttft_s):
            continue
        shorter = [s for s in witnesses if s.context < sample.context]
        sound = [(s, s.prefill_tok_s) for s in shorter if not s.rejected and s.prefill_tok_s]
        rates = [rate for s, rate in sound if s.context >= SATURATING_TOKENS]
        waits = [s.ttft_s for s, _ in sound if s.ttft_s]
        if rates and sample.prefill_tok_s > FACTOR * (usual := statistics.median(rates)):
            _reject(sample, sample.prefill_tok_s, usual, "shorter prompts")
        elif waits and sample.ttft_s * FACTOR < min(waits):
            reason = f"it took {sample.ttft_s:.3g} s, and shorter prompts took {min(waits):.3g} s"
            sample.reject("outlier", reason)


def _against_lighter_cells(samples: Sequence[Sample]) -> None:
    """Rejects streams that are much faster with more streams or more context."""
    witnesses = _witnesses(samples)
    for sample in sorted(samples, key=lambda sample: (sample.context, sample.concurrency)):
        lighter = [
            s.per_user_tok_s
            for s in witnesses
            if s.per_user_tok_s and not s.rejected and _is_lighter(s, sample)
        ]
        rate = None if sample.rejected else sample.per_user_tok_s
        if lighter and rate and rate > FACTOR * max(lighter):
            _reject(sample, rate, max(lighter), "a stream in lighter cells")
