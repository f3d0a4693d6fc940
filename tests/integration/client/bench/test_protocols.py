"""Each protocol, through the command, against a server of known timing."""

import json
import statistics
from pathlib import Path

import pytest

from tests.support.bench import fake_model
from tests.support.bench.commands import bench, cli

QUICK = "--warmup 0 --repeats 1 --window 0.5"


def test_tg_is_a_cold_turn_and_three_distinct_appended_ones(serve):
    server = serve(tok_s=2000, acceptance=(0.75, 0.5))
    done = bench(server.url, "tg --context 4k -o tg.json")
    assert done.status == 0 and done.json == json.loads(Path("tg.json").read_text())
    assert done.json["settings"]["protocol"] == "TG-v1"
    histories = [request["messages"] for request in server.requests[:1] + server.requests[-3:]]
    assert [len(history) for history in histories] == [1, 3, 5, 7]
    assert all(history == histories[-1][: len(history)] for history in histories)
    assert len({history[-1]["content"] for history in histories}) == 4
    asked = {(r["max_tokens"], r["temperature"], r["top_p"]) for r in server.requests}
    assert asked == {(256, 1.0, 0.95)}
    assert done.json["warmup"][0]["prompt_tokens"] == pytest.approx(4096, abs=8)
    assert all(s["cached_tokens"] > 4000 and s["completion_tokens"] == 256 for s in done.samples)
    assert done.json["cells"][0]["draft_acceptance"]["by_position"] == [0.75, 0.5]


@pytest.mark.parametrize("vllm", [True, False])
def test_rate_and_ttft_are_those_at_which_the_server_wrote(serve, vllm):
    """Load only delays a reading, so one clean request among many shows that there is no bias."""
    server = serve(tok_s=500, chunk=5, vllm=vllm)
    errors = []
    while not any(rate < 0.01 and wait < 0.01 for rate, wait in errors):
        assert len(errors) < 30, errors
        samples = bench(server.url, "tg").samples
        turns = [timing for timing in server.timings if len(timing.events) > 1][-3:]
        for sample, timing in zip(samples, turns, strict=True):
            (first, _), (last, tokens) = timing.events[0], timing.events[-1]
            rate = sample["decode_tok_s"] * (last - first) / (tokens - 1)
            errors.append((abs(rate - 1), abs(sample["ttft_s"] - (first - timing.received))))


def test_a_first_event_of_several_tokens_is_pointed_out(serve):
    done = bench(serve(first_chunk=5).url, "tg --max-tokens 50")
    assert any("held 5 tokens" in note for sample in done.samples for note in sample["notes"])
    assert done.json["settings"]["protocol"] == "TG-v1, modified"


def test_a_server_with_only_openais_fields_is_measured_and_the_file_says_so(serve):
    done = bench(serve(vllm=False, strict=True).url, "tg --context 1k --max-tokens 100")
    assert done.status == 0 and len(done.samples) == 3
    assert {"ignore_eos", "reasoning"} < set(done.json["settings"]["refused_by_server"])


@pytest.mark.parametrize("vllm", [True, False])
def test_prefill_is_cold_and_rated_per_sample_at_the_actual_count(serve, vllm):
    server = serve(vllm=vllm, prefill_tok_s=20_000, ttft_s=0.1)
    done = bench(server.url, "prefill --contexts 1k,3000 --repeats 2")
    assert done.status == 0
    for sample in done.samples:
        assert sample["prompt_tokens"] == pytest.approx(sample["context"], abs=8)
        computed = sample["prompt_tokens"] - sample["cached_tokens"]
        assert sample["prefill_tok_s"] == computed / sample["ttft_s"]
        assert sample["cached_tokens"] < 16
    starts = [request["messages"][0]["content"][:16] for request in server.requests[2:]]
    assert len(set(starts)) == len(starts) >= 6


def test_a_prompt_at_the_servers_limit_leaves_room_for_its_answer(serve):
    done = bench(serve(max_model_len=4096).url, "prefill --contexts 4k --repeats 1")
    assert 4000 < done.samples[0]["prompt_tokens"] < 4096


def test_coding_repeats_one_task_after_a_hidden_one(serve):
    server = serve()
    done = bench(server.url, "coding --repeats 4 --max-tokens 60")
    rates = sorted(sample["decode_tok_s"] for sample in done.samples)
    spread = done.json["cells"][0]["decode_tok_s"]
    assert (spread["min"], spread["max"], spread["samples"]) == (rates[0], rates[-1], 4)
    assert spread["median"] == (rates[1] + rates[2]) / 2
    assert len(server.requests) == 5 and len({str(r) for r in server.requests}) == 1


def test_decode_repeats_its_matrix_in_random_order_after_a_hidden_warmup(serve):
    line = "decode --contexts 0,1k --concurrency 1,3 --warmup 0.1 --repeats 2 --window 0.4"
    done = bench(serve(tok_s=100).url, line)
    assert done.status == 0 and len(done.json["warmup"]) == 3
    in_time = [(s["context"], s["concurrency"]) for s in sorted(done.samples, key=_when)]
    assert in_time[:4] != in_time[4:] and set(in_time[:4]) == set(in_time[4:])
    for cell in done.json["cells"]:
        assert cell["decode_tok_s"]["samples"] == 2 and not cell["capacity_limited"]
    each = [sample["decode_tok_s"] / sample["concurrency"] for sample in done.samples]
    assert statistics.median(each) == pytest.approx(100, rel=0.3)  # a stall can bend any one
    assert "[8/8]" in done.err


def _when(sample):
    return sample["at_s"]


@pytest.mark.parametrize("percent", [0, 25, 100])
def test_streams_share_all_but_their_unique_part(serve, percent):
    server = serve(tok_s=100)
    bench(server.url, f"decode --contexts 2k --concurrency 2 --unique-percent {percent} {QUICK}")
    a, b = (fake_model.render(request["messages"]) for request in server.requests[-2:])
    shared = fake_model.shared_tokens(a, b)
    assert len(a) == pytest.approx(2048, abs=16)
    assert shared == pytest.approx(2048 * (1 - percent / 100), abs=48)


def test_the_window_waits_for_the_whole_load(serve):
    server = serve(tok_s=100, ttft_s=1)
    (sample,) = bench(server.url, f"decode --contexts 0 --concurrency 32 {QUICK}").samples
    assert sample["active_streams"] == pytest.approx(32) and not sample["rejected"]


@pytest.mark.parametrize("vllm", [True, False])
def test_a_cell_past_the_servers_capacity_is_marked(serve, vllm):
    server = serve(tok_s=100, slots=2, vllm=vllm)
    tokens = 2000 if vllm else 150
    done = bench(server.url, f"decode --contexts 0 --concurrency 4 --max-tokens {tokens} {QUICK}")
    (cell,) = done.json["cells"]
    assert done.status == 0 and cell["capacity_limited"]
    assert cell["samples"][0]["active_streams"] < 2.5
    assert cell["samples"][0].get("largest_queue") == (2 if vllm else None)


def test_the_table_names_the_figures_and_what_went_unseen(serve):
    done = cli(f"bench coding --repeats 2 --max-tokens 50 --settle 0 --url {serve().url}/v1/")
    assert "decode tok/s" in done.out and "No --server-log" in done.out
    assert done.err.splitlines()[-1] == f"Saved to {next(Path().glob('coding-*.json'))}"
