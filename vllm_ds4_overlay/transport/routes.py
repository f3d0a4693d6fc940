"""Which route serves which size. The table depends on the byte count alone, as all ranks see it."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from vllm_ds4_overlay.base.units import KIB, format_bytes

Placement = Literal["push", "pull", "host"]
PLACEMENTS: tuple[Placement, ...] = get_args(Placement)

FALLBACK = "fallback"
Timings = Mapping[int, Mapping[str, float]]
"""Seconds per call, by size and then by a route's name or `FALLBACK`.

A route is absent at the sizes for which it has no room.
"""

_CLEAR_WIN = 0.95  # Anything closer than this to the fallback is a tie, and the fallback has it.


@dataclass(frozen=True)
class Route:
    placement: Placement
    two_shot: bool

    def __str__(self) -> str:
        return f"{self.placement} {'two' if self.two_shot else 'one'}-shot"


def routes_over(placements: Iterable[Placement]) -> list[Route]:
    return [Route(placement, two_shot) for placement in placements for two_shot in (False, True)]


def sizes_to_time(min_bytes: int, max_bytes: int) -> list[int]:
    """Lists both ends and each power of two from 4 KiB, since NCCL's speed jumps at such sizes."""
    powers = (4 * KIB << shift for shift in range(max_bytes.bit_length()))
    return sorted({min_bytes, max_bytes, *(n for n in powers if min_bytes < n < max_bytes)})


@dataclass(frozen=True)
class RouteTable:
    """`routes[i]` serves sizes up to `limits[i]`. `None`, and all beyond, is the fallback."""

    limits: tuple[int, ...] = ()
    routes: tuple[Route | None, ...] = ()

    @classmethod
    def from_timings(cls, timings: Timings, routes: list[Route], *, forced: bool) -> "RouteTable":
        """Picks the fastest routes. A size between two timed ones needs a win at both.

        `forced` takes the fastest of `routes` over the whole timed range, win or lose.
        """

        def fastest(*sizes: int) -> Route | None:
            winners = [
                route
                for route in routes
                if all(str(route) in timings[n] for n in sizes)
                if forced
                or all(timings[n][str(route)] < _CLEAR_WIN * timings[n][FALLBACK] for n in sizes)
            ]
            return min(winners, key=lambda r: sum(timings[n][str(r)] for n in sizes), default=None)

        spans: list[tuple[int, Route | None]] = []
        below = 0
        for size in sorted(timings):
            if not below or size - 1 > below:
                spans.append((size - 1, fastest(below, size) if below else None))
            spans.append((size, fastest(size)))
            below = size
        next_routes = [route for _, route in spans[1:]] + [None]
        ends = [span for span, then in zip(spans, next_routes, strict=False) if span[1] != then]
        return cls(tuple(limit for limit, _ in ends), tuple(route for _, route in ends))

    def route(self, num_bytes: int) -> Route | None:
        index = bisect_left(self.limits, num_bytes)
        return self.routes[index] if index < len(self.routes) else None

    @property
    def placements(self) -> set[Placement]:
        return {route.placement for route in self.routes if route}

    def describe(self, fallback: str) -> str:
        spans = [
            f"{route or fallback} {_up_to(limit)}"
            for limit, route in zip(self.limits, self.routes, strict=True)
            if limit > 1  # No element is a single byte.
        ]
        return ", ".join([*spans, f"{fallback} above"]) if spans else f"{fallback} for every size"


def _up_to(limit: int) -> str:
    return f"below {format_bytes(limit + 1)}" if limit % 2 else f"to {format_bytes(limit)}"
