"""The results in a report, each with a name and the colour of its configuration."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_ds4_overlay.client.bench.loading import load
from vllm_ds4_overlay.client.bench.result import Result

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^v<>"
_SETTINGS = ("profile", "arguments", "labels")


@dataclass(frozen=True)
class Series:
    name: str
    result: Result
    colour: str
    marker: str  # tells apart the results of one kind that share a colour


def load_series(paths: Sequence[Path]) -> list[Series]:
    stems_differ = len({path.stem for path in paths}) == len(paths)
    configurations: dict[tuple[str, int], int] = {}
    seen: Counter[tuple[str, str]] = Counter()
    found: list[Series] = []
    for path in paths:
        name = path.stem if stems_differ else f"{path.parent.name}/{path.stem}"
        for result in load(path):
            recorded = json.dumps([result.server.get(n) for n in ("model", "version", *_SETTINGS)])
            seen[recorded, result.kind] += 1
            # Two runs that recorded no settings may be of anything, so they count as different.
            has_settings = any(map(result.server.get, _SETTINGS))
            key = (recorded, 1 if has_settings else seen[recorded, result.kind])
            colour = _COLOURS[configurations.setdefault(key, len(configurations)) % len(_COLOURS)]
            alike = sum((s.colour, s.result.kind) == (colour, result.kind) for s in found)
            found.append(Series(name, result, colour, _MARKERS[alike % len(_MARKERS)]))
    return found
