"""Which rates the rest of a run contradicts."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ds4_overlay.client.bench import outliers
from vllm_ds4_overlay.client.bench.result import Sample


def prefill(context, ttft_s):
    return Sample(context=context, ttft_s=ttft_s, prefill_tok_s=context / ttft_s)


def rules(cells):
    return [[rejection.rule for rejection in s.rejected] for cell in cells for s in cell.samples]


def test_a_million_tokens_in_one_second_is_rejected_and_the_real_run_is_not():
    curve = [prefill(8192, 0.7), prefill(65536, 6), prefill(131072, 13.5)]
    *_, million = cells = outliers.checked_cells(
        "prefill", [*curve, prefill(1044482, 1.0), prefill(1044482, 1.1), prefill(1044482, 261)]
    )
    assert rules(cells) == [[], [], [], ["outlier"], ["outlier"], []]
    assert million.rejected and million.prefill_tok_s.median == 1044482 / 261


@given(
    st.lists(st.integers(1, 1 << 20), min_size=1, unique=True),
    st.floats(0.001, 0.1),
    st.floats(100, 30_000),
    st.floats(1e4, 1e7),
)
def test_no_honest_prefill_curve_is_rejected(contexts, fixed_s, tok_s, attention_scale):
    samples = [prefill(n, fixed_s + n / tok_s * (1 + n / attention_scale)) for n in contexts]
    assert not any(rules(outliers.checked_cells("prefill", samples)))


@given(st.integers(3, 6), st.data(), st.floats(4, 200), st.floats(500, 30_000))
def test_one_stalled_prefill_is_rejected_and_its_sound_neighbours_are_not(num, data, stall, tok_s):
    odd = data.draw(st.integers(0, num - 2))  # the longest prompt may really be that slow
    contexts = [8192 << n for n in range(num)]
    samples = [prefill(c, c / tok_s * (stall if n == odd else 1)) for n, c in enumerate(contexts)]
    found = rules(outliers.checked_cells("prefill", samples))
    assert found == [["outlier"] * (n == odd) for n in range(num)]


def test_a_stall_in_a_short_prompt_or_in_the_warmup_rejects_no_sound_cell():
    sound = [prefill(16384, 1.8), prefill(65536, 7.9)]
    assert rules(outliers.checked_cells("prefill", [prefill(512, 30), *sound])) == [
        ["outlier"],
        [],
        [],
    ]
    assert rules(outliers.checked_cells("prefill", sound, [prefill(8192, 9)])) == [[], []]


@pytest.mark.parametrize("ttfts_s", [(1.0, 1.0, 1.1), (0.1, 0.2, 0.4)], ids=["fixed", "tokenizing"])
def test_cached_prompts_do_not_outvote_the_one_cold_prompt(ttfts_s):
    cached = [prefill(32768 << n, ttft_s) for n, ttft_s in enumerate(ttfts_s)]
    found = rules(outliers.checked_cells("prefill", [prefill(8192, 1), *cached]))
    assert found == [[], *[["outlier"]] * 3]


def test_a_slow_cell_whose_repeats_agree_is_not_outvoted():
    samples = [*[prefill(8192, 9)] * 3, prefill(16384, 1.8), prefill(32768, 3.7)]
    assert rules(outliers.checked_cells("prefill", samples)) == [
        [],
        [],
        [],
        ["outlier"],
        ["outlier"],
    ]


def test_one_stalled_decode_cell_is_rejected_and_the_heavier_ones_are_not():
    samples = [
        Sample(context=0, concurrency=n, per_user_tok_s=rate, decode_tok_s=n * rate)
        for n, rate in [(1, 20), (4, 170), (16, 110)]
    ]
    assert rules(outliers.checked_cells("decode", samples)) == [["outlier"], [], []]


def test_a_longer_prompt_may_not_end_far_sooner():
    assert rules(outliers.checked_cells("prefill", [prefill(512, 4), prefill(2048, 1)]))[1] == [
        "outlier"
    ]


@pytest.mark.parametrize(
    ("rates", "odd"), [([100, 400], 1), ([100, 20, 110], 1), ([100, 145, 90], None)]
)
def test_a_repeat_that_is_out_of_line_is_rejected(rates, odd):
    cells = outliers.checked_cells("tg", [Sample(context=0, decode_tok_s=rate) for rate in rates])
    assert rules(cells) == [["outlier"] * (index == odd) for index in range(len(rates))]


def test_a_heavier_cell_may_not_give_each_stream_far_more():
    samples = [
        Sample(context=context, concurrency=n, per_user_tok_s=rate, decode_tok_s=n * rate)
        for context, n, rate in [(0, 1, 200), (0, 64, 39), (8192, 1, 290), (8192, 64, 2000)]
    ]
    assert rules(outliers.checked_cells("decode", samples)) == [[], [], [], ["outlier"]]


def decode(context, rate):
    return Sample(context=context, per_user_tok_s=rate, decode_tok_s=rate)


@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_a_large_run_takes_linear_work_and_still_shows_its_outlier(kind):
    def calls(rows):
        rates = {4096 + 64 * n: 5000 * (40 if n == rows // 2 + 1 else 1) for n in range(rows)}
        made = [decode(c, r) if kind == "decode" else prefill(c, c / r) for c, r in rates.items()]
        counted = []
        sys.setprofile(lambda *_: counted.append(None))
        try:
            cells = outliers.checked_cells(kind, made)
        finally:
            sys.setprofile(None)
        assert [n for n, found in enumerate(rules(cells)) if found] == [rows // 2 + 1]
        return len(counted)

    assert calls(450) < 3.5 * calls(150)
