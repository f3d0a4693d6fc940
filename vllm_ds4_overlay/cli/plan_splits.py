"""What `vllm-ds4 plan --gpus N` prints."""

import json
from collections.abc import Iterator, Sequence
from textwrap import fill

from vllm_ds4_overlay.base.columns import columns
from vllm_ds4_overlay.base.units import format_bytes
from vllm_ds4_overlay.cli import plan_report as report
from vllm_ds4_overlay.estimate.advice import Alternative
from vllm_ds4_overlay.estimate.splits import Comparison, SplitEstimate

_WIDTH = 100


def show(
    name: str, cards: str, found: Comparison, advice: Sequence[Alternative], as_json: bool
) -> None:
    best = found.recommended
    if as_json:
        plans = [
            report.document(one.estimate) | {"longest_context": one.longest_context}
            for one in found.splits
        ]
        chosen = {"recommended": report.document(best) if best.fits else None}
        others = {"alternatives": report.advice_documents(advice)}
        print(json.dumps({"model": name, "plans": plans, **chosen, **others}, indent=2))
        return
    print(f"{name} on {cards}, with {report.DRAFTS[best.footprint.draft]}")
    print(f"Every row has {report.keys(best, with_layers=False)}.\n")
    print(columns(_rows(found), "<>>>><"), end="\n\n")
    for paragraph in _verdict(found):
        print(fill(paragraph, _WIDTH, break_on_hyphens=False))
    report.print_advice(advice)


def _rows(found: Comparison) -> Iterator[list[str]]:
    users = f"users at {_tokens(found.recommended.user_tokens)}"
    yield ["split", "weights", "KV tokens", users, "longest context", ""]
    for split in found.splits:
        one = split.estimate
        weights = format_bytes(max(gpu.weight_bytes for gpu in one.gpus))
        held = [f"{one.kv_tokens:,}", str(one.users)] if one.fits else ["-", "-"]
        note = "marginal" * one.marginal if one.fits else f"{format_bytes(one.short_bytes)} short"
        yield [one.sharding.shape, weights, *held, _tokens(split.longest_context), note]


def _verdict(found: Comparison) -> Iterator[str]:
    best = found.recommended
    if not best.fits:
        yield "No split of these GPUs holds this model."
        return
    why = ", with a fit that is marginal" if best.marginal else ""
    yield f"Recommended: {best.sharding.shape}{why}."
    if best.sharding.pp > 1:
        yield "A wider split would answer one request faster, but has too little room."
    if best.footprint.model.can_draft and not best.footprint.draft:
        yield "It runs without the draft, which would make decoding faster and takes more room."
    if wider := found.without_draft:
        yield (
            f"With --draft none, {wider.sharding.shape} fits too, with a context of "
            f"{_tokens(wider.limits.max_model_len)}. `vllm-ds4 bench` tells which is faster."
        )
    roomiest = max(found.splits, key=_room)
    if roomiest.estimate.sharding != best.sharding and roomiest.estimate.fits:
        yield (
            f"It trades room for speed: {roomiest.estimate.sharding.shape} holds more, but its "
            "stages take turns, so each request is slower."
        )
    yield report.users(best)
    if tables := report.tables(best).describe():
        yield tables


def _room(split: SplitEstimate) -> int:
    return split.estimate.kv_tokens or 0


def _tokens(count: int | None) -> str:
    if not count:
        return "-"
    unit, size = next(u for u in (("M", 1 << 20), ("K", 1 << 10), ("", 1)) if count % u[1] == 0)
    return f"{count // size}{unit}"
