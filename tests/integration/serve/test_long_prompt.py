"""The long prompt of the GPU checks: what it reaches, and the rule that judges it."""

import random
from dataclasses import replace

import pytest

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo import long_prompt, one_gpu
from vllm_ds4_overlay.lab.demo.long_prompt import JUDGED, KEPT, LENGTH, Answer, judge
from vllm_ds4_overlay.lab.demo.run import speculative_flags
from vllm_ds4_overlay.lab.demo.server import Completion
from vllm_ds4_overlay.lab.demo.stock import ONLY_THE_SIMULATOR, TOLERANCE


@pytest.mark.serve
@pytest.mark.thorough
def test_it_reaches_the_split_indexer_and_keys_that_are_dropped(serve, tmp_path):
    sizes = {"num_hidden_layers": 2, "compress_ratios": [0, 4, 0], "index_n_heads": 64}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 2}
    write_checkpoint(tmp_path, one_gpu.config(Draft.MTP, **sizes))
    flags = [*long_prompt.FLAGS, "--max-num-batched-tokens", "256"]
    with serve(tmp_path, 1, "sm90", flags, ONLY_THE_SIMULATOR) as server:
        stock = long_prompt.ask(server, 640)
    with serve(tmp_path, 3, "sm90", [*flags, *speculative_flags(Draft.MTP)]) as server:
        answer = long_prompt.ask(server, 640)

    assert (stock.scorers, answer.scorers) == (set(), {0, 1, 2})
    assert answer.completion.tokens == stock.completion.tokens
    for rows in answer.selected.values():
        assert list(rows) == list(JUDGED)
        assert len(set(range(LENGTH // 4)) - set(rows[LENGTH])) == 113  # in the decoded row
    passed, line = judge(answer, stock, 3, TOLERANCE)
    print(line)
    assert passed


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
