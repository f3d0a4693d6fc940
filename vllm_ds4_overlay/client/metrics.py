"""What the server's Prometheus endpoint says about its queue, cache, draft and lifetime."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Self

from prometheus_client.parser import text_string_to_metric_families
from pydantic import computed_field

from vllm_ds4_overlay.client.endpoint import Endpoint
from vllm_ds4_overlay.client.records import Record
from vllm_ds4_overlay.client.reply import RequestError

_FIELDS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:generation_tokens_total": "generated",
    "vllm:prefix_cache_hits_total": "cache_hits",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "llamacpp:requests_processing": "running",
    "llamacpp:requests_deferred": "waiting",
    "llamacpp:tokens_predicted_total": "generated",
    "process_start_time_seconds": "process_started",
}
_CREATED = "vllm:generation_tokens_created"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
_VERIFIED = "vllm:spec_decode_num_verified_tokens_per_pos_total"
_CACHE = "vllm:cache_config_info"
_NOT_OFFERED = (401, 403, 404, 405, 501)  # a gateway hides them, and llama.cpp answers 501


class Acceptance(Record):
    drafts: int
    accepted: list[int]  # how many drafts were accepted as far as each position

    @computed_field  # type: ignore[prop-decorator]
    @property
    def by_position(self) -> list[float]:
        return [count / max(self.drafts, 1) for count in self.accepted]

    @classmethod
    def total(cls, parts: Sequence["Acceptance"]) -> Self | None:
        columns = zip_longest(*(part.accepted for part in parts), fillvalue=0)
        drafts = sum(part.drafts for part in parts)
        return cls(drafts=drafts, accepted=list(map(sum, columns))) if drafts else None

    def __str__(self) -> str:
        return "/".join(f"{share * 100:.0f}" for share in self.by_position) + "%"


@dataclass(frozen=True)
class Snapshot:
    """The metrics at one moment, summed over engines. None is a figure that is not given."""

    running: float | None = None
    waiting: float | None = None
    generated: float | None = None
    cache_hits: float | None = None
    drafts: float | None = None
    process_started: float | None = None
    engine_started: float | None = None
    accepted: dict[int, float] = field(default_factory=dict)  # by draft position
    cache_config: dict[str, str] = field(default_factory=dict)
    verified: dict[int, float] = field(default_factory=dict)  # by draft position

    @property
    def requests(self) -> float:
        return (self.running or 0) + (self.waiting or 0)

    def restarted_since(self, earlier: "Snapshot") -> bool:
        if self.generated is not None and self.generated < (earlier.generated or 0):
            return True
        starts = [
            (self.process_started, earlier.process_started),
            (self.engine_started, earlier.engine_started),
        ]
        return any(now and then and now != then for now, then in starts)

    def cache_hits_since(self, earlier: "Snapshot") -> int | None:
        if self.cache_hits is None or earlier.cache_hits is None:
            return None
        return max(0, round(self.cache_hits - earlier.cache_hits))

    def acceptance_since(self, earlier: "Snapshot") -> Acceptance | None:
        if self.drafts is None or earlier.drafts is None or self.drafts <= earlier.drafts:
            return None
        return Acceptance(
            drafts=round(self.drafts - earlier.drafts),
            accepted=[
                round(count - earlier.accepted.get(position, 0))
                for position, count in sorted(self.accepted.items())
            ],
        )


def parse(text: str) -> Snapshot:
    # The parser is slow and most lines are histograms; streams wait while this runs.
    names = (*_FIELDS, _CREATED, _ACCEPTED, _VERIFIED, _CACHE)
    wanted = "\n".join(line for line in text.splitlines() if line.startswith(names))
    sums: dict[str, float] = defaultdict(float)
    by_position: dict[str, dict[int, float]] = {_ACCEPTED: {}, _VERIFIED: {}}
    cache_config = {}
    try:
        families = list(text_string_to_metric_families(wanted))
    except ValueError as error:
        raise RequestError("/metrics is not in Prometheus's format") from error
    for family in families:
        for sample in family.samples:
            if not math.isfinite(sample.value):
                continue
            if sample.name in _FIELDS:
                sums[_FIELDS[sample.name]] += sample.value
            elif sample.name == _CREATED:
                sums["engine_started"] = max(sums["engine_started"], sample.value)
            elif sample.name in by_position and sample.labels.get("position", "").isdecimal():
                counts, position = by_position[sample.name], int(sample.labels["position"])
                counts[position] = counts.get(position, 0) + sample.value
            elif sample.name == _CACHE:
                cache_config = sample.labels
    accepted, verified = by_position.values()
    return Snapshot(**sums, accepted=accepted, verified=verified, cache_config=cache_config)


async def fetch(endpoint: Endpoint) -> Snapshot:
    """The metrics, empty where the server offers none. Any other failure is a `RequestError`."""
    try:
        return parse((await endpoint.fetch("/metrics")).decode(errors="replace"))
    except RequestError as error:
        if error.status not in _NOT_OFFERED:
            raise
        return Snapshot()


async def read(endpoint: Endpoint) -> Snapshot:
    """The metrics, empty where the server offers none or fails to give them."""
    try:
        return await fetch(endpoint)
    except RequestError:
        return Snapshot()
