"""Ranks that die, freeze, leave or disagree: an error that names them, never a hang or a sum."""

import os
import queue
import signal
import threading
import time

import pytest
import torch

from tests.support.transport.on_ranks import first_outcomes, forced, on_ranks, sums_correctly
from tests.support.transport.programs import need
from vllm_ds4_overlay.transport import AllReduceError

pytestmark = need("g++")

FOR_EVER = 10**6  # A test that passes with this deadline did not wait for it.


def errors_until_and_after_failure(reducer, group, reported):
    with pytest.raises(AllReduceError) as caught:
        while True:
            assert sums_correctly(reducer, group, numel=16000)
    errors = [caught.value, reported.get(timeout=60)]
    for again in (reducer.check, lambda: reducer.all_reduce(torch.ones(4, dtype=torch.int64))):
        with pytest.raises(AllReduceError) as caught:
            again()
        errors.append(caught.value)
    reducer.close()
    return {(error.peer, str(error)) for error in errors}


def lose_rank_1(group, device, how, timeout):
    reported = queue.Queue()
    reducer = forced(group, on_failure=reported.put, timeout=timeout, startup_timeout=FOR_EVER)
    group.gather(None)
    reducer.serving()
    if group.rank == 1 and how == "close":
        reducer.close()
        threading.Event().wait()
    if group.rank == 1:  # At an arbitrary point of some call.
        threading.Timer(0.05, os.kill, (os.getpid(), how)).start()
    return errors_until_and_after_failure(reducer, group, reported)


def assert_names_rank_1(outcomes, ranks, words):
    for rank in ranks:
        ((peer, message),) = outcomes[rank]
        assert peer == 1 and f"failed on rank {rank}: {words}" in message and "\n" not in message


def test_a_killed_peer_is_named_at_once_and_for_good():
    outcomes = first_outcomes(5, lose_rank_1, 5, how=signal.SIGKILL, timeout=FOR_EVER)
    assert str(outcomes[1]) == "rank 1 died with status -9"
    assert_names_rank_1(outcomes, [0, 2, 3, 4], "rank 1 has exited")


def test_a_peer_that_closes_early_is_named():
    outcomes = first_outcomes(2, lose_rank_1, how="close", timeout=FOR_EVER)
    assert_names_rank_1(outcomes, [0, 2], "rank 1 has exited or closed")


def test_a_frozen_peer_is_named_at_the_serving_deadline():
    outcomes = first_outcomes(2, lose_rank_1, how=signal.SIGSTOP, timeout=3)
    assert_names_rank_1(outcomes, [0, 2], "rank 1 sent nothing to rank")


def be_late(group, device):
    with forced(group, timeout=1.5) as reducer:
        if group.rank == 1:
            time.sleep(2)
        in_start_up = sums_correctly(reducer, group)
        reducer.serving()
        if group.rank == 1:
            group.gather(None)  # Returns only once the others have given up.
        else:
            with pytest.raises(AllReduceError):
                sums_correctly(reducer, group, numel=1)
            group.gather(None)
        with pytest.raises(AllReduceError) as caught:  # No call of rank 1's own has failed.
            reducer.check()
        return in_start_up, caught.value.peer


def test_lateness_is_borne_at_start_up_and_later_even_the_late_rank_learns_of_the_failure():
    assert on_ranks(be_late) == [(True, 1)] * 3


def leave_after_the_last_call(group, device):
    for _ in range(5):
        with forced(group, max_size=4096) as reducer:
            assert sums_correctly(reducer, group)
    return True


def test_leaving_while_peers_finish_the_last_call_is_no_failure():
    assert on_ranks(leave_after_the_last_call) == [True] * 3


def disagree(group, device, odd_one):
    with forced(group, startup_timeout=FOR_EVER) as reducer:
        assert sums_correctly(reducer, group)
        with pytest.raises(AllReduceError, match="differ in size, dtype or order") as caught:
            reducer.all_reduce(odd_one if group.rank == 1 else torch.ones(64, dtype=torch.bfloat16))
        return caught.value.peer


@pytest.mark.parametrize(
    "odd_one",
    [torch.ones(63).bfloat16(), torch.ones(30000).bfloat16(), torch.ones(64).half()],
    ids=["shorter", "longer", "dtype"],
)
def test_ranks_that_disagree_all_fail(odd_one):
    assert on_ranks(disagree, odd_one=odd_one) == [1, 2, 1]
