import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_ds4_overlay.base.units import KIB, MIB
from vllm_ds4_overlay.transport.communicator import StreamChannelMap
from vllm_ds4_overlay.transport.layout import ChannelLayout
from vllm_ds4_overlay.transport.routes import FALLBACK, RouteTable, routes_over, sizes_to_time

seeded = settings(derandomize=True, database=None, deadline=None)
ROUTES = ONE_SHOT, TWO_SHOT = routes_over(["push"])


def timings(by_size):
    names = [*map(str, ROUTES), FALLBACK]
    return {size: dict(zip(names, times, strict=True)) for size, times in by_size.items()}


def test_a_spike_in_the_fallback_wins_that_size_alone():
    measured = timings({32 * KIB: (20, 25, 16), 64 * KIB: (26, 30, 71), 128 * KIB: (50, 40, 30)})
    table = RouteTable.from_timings(measured, ROUTES, forced=False)
    assert [table.route(64 * KIB + step) for step in (-2, 0, 2)] == [None, ONE_SHOT, None]
    assert table.describe("NCCL") == "NCCL below 64 KiB, push one-shot to 64 KiB, NCCL above"


def test_the_fastest_route_may_change_back_and_ties_go_to_the_fallback():
    measured = timings({1: (4, 6, 14), 8192: (9, 7, 14), 16384: (9, 12, 15), 32768: (20, 21, 20.5)})
    table = RouteTable.from_timings(measured, ROUTES, forced=False)
    assert [table.route(size) for size in measured] == [ONE_SHOT, TWO_SHOT, ONE_SHOT, None]
    assert table.route(0) is None


@pytest.mark.parametrize("forced", [False, True])
def test_a_route_takes_no_size_above_the_last_for_which_it_has_room(forced):
    measured = timings({MIB: (1, 5, 9), 2 * MIB: (1, 8, 9), 3 * MIB: (1, 12, 9)})
    del measured[2 * MIB][str(ONE_SHOT)], measured[3 * MIB][str(ONE_SHOT)]
    table = RouteTable.from_timings(measured, ROUTES, forced=forced)
    found = [table.route(size) for size in (MIB, MIB + 2, 2 * MIB, 3 * MIB)]
    assert found == [ONE_SHOT, TWO_SHOT, TWO_SHOT, TWO_SHOT if forced else None]


def test_a_channel_takes_the_memory_that_the_docs_give():
    def mib(world):
        push, pull = (ChannelLayout(world, 3 * MIB, at_sender) for at_sender in (False, True))
        return [round(n / MIB) for n in (push.shared_bytes, pull.shared_bytes, pull.history_bytes)]

    assert [mib(world) for world in (3, 5, 7)] == [[12, 6, 14], [14, 6, 16], [15, 6, 16]]


def test_equal_minimum_and_maximum_route_exactly_that_size():
    (size,) = sizes_to_time(64 * KIB, 64 * KIB)
    table = RouteTable.from_timings(timings({size: (9, 8, 1)}), ROUTES, forced=True)
    assert [table.route(size + step) for step in (-2, 0, 2)] == [None, TWO_SHOT, None]


@seeded
@given(st.data(), st.integers(1, MIB), st.integers(1, MIB), st.booleans())
def test_a_route_is_used_only_where_it_won_on_both_sides(data, one_end, other_end, forced):
    sizes = sizes_to_time(*sorted([one_end, other_end]))
    measured = timings({n: data.draw(st.tuples(*[st.integers(1, 9)] * 3)) for n in sizes})
    table = RouteTable.from_timings(measured, ROUTES, forced=forced)
    for size in {timed + step for timed in sizes for step in (-1, 0, 1)}:
        route = table.route(size)
        if not sizes[0] <= size <= sizes[-1]:
            assert route is None
            continue
        sides = max(n for n in sizes if n <= size), min(n for n in sizes if n >= size)
        winners = [
            candidate
            for candidate in ROUTES
            if forced or all(measured[n][str(candidate)] < measured[n][FALLBACK] for n in sides)
        ]
        assert route in (winners or [None])


def test_two_streams_get_a_channel_each_and_a_third_waits_its_turn():
    streams = StreamChannelMap(2)
    entered = [streams.assign(stream, None) for stream in (7, 0, 7, 9, 0, 7)]
    assert entered == [(0, None), (1, None), (0, None), (0, 7), (1, None), (0, 9)]


@pytest.mark.parametrize("capture", [0, 5])
def test_captured_calls_follow_only_their_own_capture(capture):
    streams = StreamChannelMap(1)
    calls = [(1, None), (2, capture), (3, capture), (2, capture + 1), (2, None)]
    assert [streams.assign(*call)[1] for call in calls] == [None, None, 2, None, 1]
