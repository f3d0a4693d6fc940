"""The GPU's form of the protocol, with several blocks a rank, on a hostile simulated machine."""

from itertools import product

import pytest
import torch

from tests.support.transport.programs import (
    NO_INLINING,
    build,
    need,
    random_script,
    script_of,
    scripted,
    verdict,
)
from vllm_ds4_overlay.transport.selftest import patterns

pytestmark = need("g++")

BOTH = AT_RECEIVER, AT_SENDER = 0, 1
EVENTS = ["kill", "freeze", "size", "format", "schedule", "skip", "overlap"]


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    built = {}

    def for_world(world):
        if world not in built:
            folder = tmp_path_factory.mktemp("sim")
            built[world] = build("simulator.cpp", folder, world, "-Og", *NO_INLINING)
        return built[world]

    return for_world


def simulate(program, world, seed, at_sender, event="none", calls=60):
    return verdict([program, seed, at_sender, event], random_script(world, calls, seed))


@pytest.mark.parametrize("at_sender", BOTH)
@pytest.mark.parametrize("world", [2, 3, 7])
def test_sums_are_exact_under_any_schedule(simulator, world, at_sender):
    for seed in range(3 if world == 7 else 9):
        assert simulate(simulator(world), world, seed, at_sender) == "ok"


@pytest.mark.parametrize("event", EVENTS)
def test_after_any_mishap_a_rank_is_right_or_has_failed_and_is_silent(simulator, event):
    """The step budget also shows that calls queued behind a failure do not each time out."""
    for seed, at_sender in product(range(4), BOTH):
        assert simulate(simulator(3), 3, seed, at_sender, event, calls=30) == "ok"


def traffic(program, two_shot, probe_above_packs, calls=3):
    """The bytes that a rank writes to mailboxes at the sender, and reads, beside a late peer."""
    terms = (patterns.mixed_terms(torch.float32, 3072, 3, seed) for seed in range(calls))
    script = script_of(3, 12288, [scripted(torch.float32, two_shot, each) for each in terms])
    *counts, word = verdict(
        [program, 0, AT_SENDER, "traffic", probe_above_packs, 30], script
    ).split()
    assert word == "ok"
    return [int(count) / calls for count in counts]


@pytest.mark.parametrize(("two_shot", "needed"), [(0, 2 * 12288), (1, 2 * 2 * 4096)])
def test_only_data_and_a_header_cross_the_link_and_the_probe_saves_reads(
    simulator, two_shot, needed
):
    written, read = traffic(simulator(3), two_shot, 0)
    assert written == 12288 + 16
    assert needed < read < 0.6 * traffic(simulator(3), two_shot, 10**6)[1]


WAIT, PREFETCH = "wait_for_earlier_kernels();", "const Prefetched input(call, first_input);"
END = "if (counts) end_call(channel, call, thread, sequence.number, earlier_blocks);"

# The placements in which it is a bug, the event that should expose it, and the edits.
PLANTED = {
    "no wipe": ([AT_RECEIVER], "none", ("at_receiver.h", "i < last_extent_;", "i < 0u;")),
    "wipe by the current size": (
        [AT_RECEIVER],
        "none",
        ("at_receiver.h", "i < last_extent_;", "i < direct_at_ + direct_packs;"),
    ),
    "a buffer fewer": (
        BOTH,
        "none",
        ("layout.h", "kReceiverBuffers = 3", "kReceiverBuffers = 2"),
        ("layout.h", "kSenderBuffers = 2", "kSenderBuffers = 1"),
    ),
    "a period that three does not divide": (
        [AT_RECEIVER],
        "none",
        ("layout.h", "3 << 22", "1 << 22"),
    ),
    "one word of four": (BOTH, "none", ("wire.h", "packs[i][p] - 1u", "packs[i][0] - 1u")),
    "a repeated word is sent as it is": (
        [AT_SENDER],
        "none",
        ("at_sender.h", "splat(kRepeatWord) : pack[p]", "pack[p] : pack[p]"),
    ),
    "the probe consumes its slot": (
        [AT_SENDER],
        "none",
        ("mailboxes.h", "await<false>", "await<true>"),
    ),
    "a slot's readers change": (
        [AT_SENDER],
        "none",
        (
            "at_sender.h",
            "direct_at = channel_.broadcast_packs +",
            "direct_at = 2 * kLinePacks + channel_.slice_packs +",
        ),
    ),
    "the input is read before the wait": (
        [AT_RECEIVER],
        "none",
        ("all_reduce.h", WAIT, ""),
        ("all_reduce.h", PREFETCH, PREFETCH + WAIT),
    ),
    "the first block to start takes the large share": (
        [AT_RECEIVER],
        "none",
        ("sequence.h", "earlier_blocks == thread.blocks - 1", "earlier_blocks == 0"),
        ("sequence.h", "running - earlier_blocks", "running - (thread.blocks - 1)"),
    ),
    "the channel is released once the data is sent": (
        [AT_RECEIVER],
        "overlap",
        ("all_reduce.h", END, ""),
        ("all_reduce.h", "mail.check_headers();", END + "mail.check_headers();"),
    ),
    "overlapping launches are not refused": (
        [AT_RECEIVER],
        "overlap",
        ("sequence.h", "running == 0 || running == mark_of(call)", "true"),
    ),
    "a failed thread forwards its NaN": (
        [AT_RECEIVER],
        "kill",
        ("mailboxes.h", "if (healthy_) placement_.outgoing", "placement_.outgoing"),
    ),
    "headers are not compared": (
        [AT_RECEIVER],
        "format",
        ("mailboxes.h", "healthy_ && difference", "false"),
    ),
}


# These test the simulated machine and not the kernel, so by default each event has only its first.
FIRST = {event: bug for bug, (_, event, *_) in reversed(PLANTED.items())}.values()


@pytest.mark.parametrize(
    "bug", [b if b in FIRST else pytest.param(b, marks=pytest.mark.thorough) for b in PLANTED]
)
def test_a_planted_bug_is_caught(tmp_path, bug):
    placements, event, *edits = PLANTED[bug]
    program = build("simulator.cpp", tmp_path, 3, "-O0", *NO_INLINING, edits=edits)
    for at_sender in placements:
        verdicts = (simulate(program, 3, seed, at_sender, event) for seed in range(30))
        assert any(found != "ok" for found in verdicts), f"missed with at_sender={at_sender}"
