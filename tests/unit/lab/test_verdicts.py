"""The rules by which the demo and the GPU checks judge a server's answers."""

import math
import random
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.lab.demo import one_gpu
from vllm_ds4_overlay.lab.demo.long_prompt import JUDGED, KEPT, LENGTH, Answer, judge
from vllm_ds4_overlay.lab.demo.one_gpu import Verdict
from vllm_ds4_overlay.lab.demo.server import Completion


@given(st.lists(st.tuples(*[st.floats(-50, 0)] * 2), min_size=1))
def test_a_steps_error_is_the_rms_over_the_vocabulary_in_whatever_order_it_comes(pairs):
    ours, theirs = zip(*pairs, strict=True)
    completion = Completion([], [0], [dict(reversed([*enumerate(ours)]))], 0)
    errors = completion.errors([dict(enumerate(theirs))])
    assert errors == pytest.approx([math.sqrt(fmean((a - b) ** 2 for a, b in pairs))])


def test_a_nan_is_an_infinite_error_and_a_padded_id_is_refused():
    expected = [{0: -1.0, 1: -2.0}]
    assert Completion([], [0], [{0: math.nan, 1: -2.0}], 0).errors(expected) == [math.inf]
    with pytest.raises(Ds4Error, match="other token ids than 0 to 1"):
        Completion([], [0], [{0: -1.0, 1: -2.0, 2: -3.0}], 0).errors(expected)


def chosen(at, seed=0):
    return random.Random(f"{at} {seed}").sample(range((at + 1) // 4), KEPT)


ROWS = {at: chosen(at) for at in JUDGED}
RIGHT = Answer(Completion([], [0], [{0: -1.0, 1: -2.0}], 0), {0: ROWS, 1: ROWS, 2: {}}, {0, 1})


def with_row(at, keys):
    return replace(RIGHT, selected={0: ROWS, 1: ROWS | {at: keys}})


@pytest.mark.parametrize(
    ("answer", "start"),
    [
        (RIGHT, "PASS"),  # Rank 2 has no attention.
        (replace(RIGHT, scorers=set()), "FAIL: the long prompt did not reach the split indexer"),
        (replace(RIGHT, selected={0: ROWS}), "FAIL: at position 2303, the indexer of rank 1"),
        (with_row(2400, chosen(2400, seed=1)), "FAIL: at position 2400, the indexer of rank 1"),
        (with_row(2400, ROWS[2399]), "FAIL: at position 2400"),
        (with_row(LENGTH, [*ROWS[LENGTH][1:], -1]), "FAIL: at position 2500"),
        (replace(RIGHT, completion=Completion([], [0], [{0: -1.2, 1: -2.2}], 0)), "FAIL: after"),
    ],
)
def test_one_wrong_row_on_one_rank_fails(answer, start):
    passed, line = judge(answer, RIGHT, 3, noise=0.1)
    assert line.startswith(start) and passed == (start == "PASS")


def test_two_servers_that_select_nothing_do_not_agree():
    zeros = {at: [0] * KEPT for at in JUDGED}
    nothing = replace(RIGHT, selected={0: zeros, 1: zeros})
    assert not judge(nothing, nothing, 3, noise=0.1)[0]


@pytest.mark.parametrize(
    ("error", "stock_error", "start"),
    [
        (0.080, 0.077, "PASS: TP 3 is as close"),
        (0.120, 0.077, "FAIL: TP 3 is further"),
        (math.inf, 0.077, "FAIL: TP 3 is further"),
        (0.176, 0.15, "FAIL: stock vLLM itself"),  # the planted fault, hidden in more noise
        (2.5, 2.5, "FAIL: stock vLLM itself"),
        (math.inf, math.inf, "FAIL: stock vLLM itself"),
    ],
)
def test_real_kernels_are_judged_against_a_stock_vllm_that_is_right(error, stock_error, start):
    verdict = Verdict(error, stock_error)
    assert verdict.describe(3).startswith(start)
    assert verdict.passed == start.startswith("PASS")


def test_the_short_prompts_and_the_long_one_each_get_a_verdict():
    def oracle(completion):
        return completion.errors(RIGHT.completion.logprobs)

    def off_by(error, long=RIGHT):
        short = replace(RIGHT.completion, logprobs=[{0: error - 1, 1: error - 2}])
        return one_gpu.Answers([short] * 3, long)

    verdict, long_passed = one_gpu.compare(oracle, off_by(0.07), off_by(0.1), 3)
    assert (verdict.error, verdict.stock_error) == pytest.approx((0.1, 0.07), abs=1e-4)
    assert long_passed and not verdict.passed
    unsplit = off_by(0.07, replace(RIGHT, scorers=set()))
    verdict, long_passed = one_gpu.compare(oracle, off_by(0.07), unsplit, 3)
    assert verdict.passed and not long_passed
