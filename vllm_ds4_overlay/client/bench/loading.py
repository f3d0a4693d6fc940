"""Reads our result files, and llm-inference-bench's under the same rules."""

import math
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.secrets import redact_object
from vllm_ds4_overlay.client import records
from vllm_ds4_overlay.client.bench import outliers
from vllm_ds4_overlay.client.bench.result import Cell, Kind, Rejection, Result, Sample, Spread
from vllm_ds4_overlay.client.metrics import Acceptance
from vllm_ds4_overlay.client.records import Record

_SETTINGS = {  # their names, and ours
    "context_lengths": "contexts",
    "concurrency_levels": "concurrency",
    "duration_per_test": "window_s",
    "decode_warmup_seconds": "warmup_s",
    "unique_context_percent": "unique_percent",
    "max_tokens": "max_tokens",
    "temperature": "temperature",
}
_SERVER = {"server": "url", "model": "model", "engine": "engine"}


class _Decode(Record):
    context_tokens: NonNegativeInt
    concurrency: NonNegativeInt
    aggregate_tps: float  # negative for a cell that was skipped
    aggregate_source: str = ""
    output_tps_per_user_avg: NonNegativeFloat = 0
    inter_token_latency_avg: NonNegativeFloat = 0
    input_seq_len_avg: float = 0
    num_errors: int = 0
    capacity_limited: bool = False
    server_spec_drafts: int = 0
    server_spec_pos_accept: list[float] = Field(default_factory=list)


class _Prefill(Record):
    prompt_tokens: int = 0
    ttft_seconds: NonNegativeFloat = 0
    tok_per_sec: NonNegativeFloat = 0


class _CodingSummary(Record):
    median_generation_tok_s: NonNegativeFloat = 0
    min_generation_tok_s: NonNegativeFloat = 0
    max_generation_tok_s: NonNegativeFloat = 0


class _Coding(Record):
    runs_requested: int = 0
    runs_ok: int = 0
    summary: _CodingSummary = _CodingSummary()


class _Foreign(Record):
    metadata: dict[str, Any]
    results: list[_Decode] = Field(default_factory=list, fail_fast=True)
    prefill: dict[NonNegativeInt, _Prefill] = Field(default_factory=dict)
    coding_peak: _Coding | None = None


def load(path: Path) -> list[Result]:
    """One result for each protocol in the file."""
    results = _read(path)
    for result in results:  # another program's file, or an old one, may hold a secret
        try:
            result.settings = redact_object(result.settings)
            result.server = redact_object(result.server)
        except RecursionError:
            raise BadInputError(f"{path} is nested more deeply than any result") from None
    return results


def _read(path: Path) -> list[Result]:
    document = records.read_json(path)
    if isinstance(document, dict) and document.get("format") == "vllm-ds4-bench":
        return [records.validate(Result, document, path, "a whole result")]
    expected = "a result of `vllm-ds4 bench` or llm-inference-bench"
    foreign = records.validate(_Foreign, document, path, expected)
    decodes = [_decode(row) for row in foreign.results if row.aggregate_tps >= 0]
    prefills = [_prefill(*item) for item in foreign.prefill.items() if item[1].tok_per_sec]
    cells: dict[Kind, list[Cell]] = {
        "decode": outliers.checked_cells("decode", decodes),
        "prefill": outliers.checked_cells("prefill", prefills),
        "coding": _coding(foreign.coding_peak or _Coding()),
    }
    if not any(cells.values()):
        raise BadInputError(f"{path} holds no measurements")
    return [_result(kind, found, foreign.metadata) for kind, found in cells.items() if found]


def _result(kind: Kind, cells: list[Cell], metadata: dict[str, Any]) -> Result:
    settings = {"client": f"llm-inference-bench {metadata.get('version', '')}".strip()}
    if kind == "decode":
        settings |= {ours: metadata[name] for name, ours in _SETTINGS.items() if name in metadata}
    return Result(
        kind=kind,
        started=str(metadata.get("timestamp", "")),
        complete=True,
        settings=settings,
        # Its GPU facts are left out: they may describe the client's machine.
        server={ours: metadata.get(name) for name, ours in _SERVER.items()},
        notes=["Measured by llm-inference-bench, whose prompts differ from ours."],
        cells=cells,
    )


def _decode(row: _Decode) -> Sample:
    drafts = row.server_spec_drafts
    accepted = [round(share * drafts) for share in row.server_spec_pos_accept]
    sample = Sample(
        context=row.context_tokens,
        concurrency=row.concurrency,
        prompt_tokens=round(row.input_seq_len_avg) or None,
        decode_tok_s=row.aggregate_tps,
        per_user_tok_s=row.output_tps_per_user_avg or None,
        itl_ms=1000 * row.inter_token_latency_avg or None,
        capacity_limited=row.capacity_limited,
        draft_acceptance=Acceptance(drafts=drafts, accepted=accepted) if accepted else None,
    )
    if row.num_errors or not row.aggregate_tps:
        sample.reject("failed", f"{row.num_errors or 'all'} requests failed")
    if "chunk" in row.aggregate_source:
        sample.reject("method", "chunks were counted as tokens")
    return sample


def _prefill(context: int, row: _Prefill) -> Sample:
    sample = Sample(
        context=context,
        prompt_tokens=row.prompt_tokens or None,
        prefill_tok_s=row.tok_per_sec,
        ttft_s=row.ttft_seconds or None,
    )
    implied = row.tok_per_sec * row.ttft_seconds
    if row.prompt_tokens and not math.isclose(implied, row.prompt_tokens, rel_tol=0.05):
        sample.reject("method", "the rate is not the prompt's tokens over its TTFT")
    return sample


def _coding(coding: _Coding) -> list[Cell]:
    summary = coding.summary
    if not (median := summary.median_generation_tok_s):
        return []
    spread = Spread(
        median=median,
        min=summary.min_generation_tok_s or median,
        max=summary.max_generation_tok_s or median,
        samples=coding.runs_ok,
    )
    cell = Cell(context=0, concurrency=1, decode_tok_s=spread)
    if (lost := coding.runs_requested - coding.runs_ok) > 0:
        cell.rejected.append(Rejection(rule="failed", reason=f"{lost} requests failed"))
    return [cell]
