"""Each check passes a right server, and fails a server with its fault and no other."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.bench.commands import check, cli
from tests.support.check.servers import FAST
from vllm_ds4_overlay.client.check.logprobs import distance


def failed(done):
    return {name for name, status in done.statuses.items() if status == "fail"}


def test_a_right_server_passes_everything(serve):
    done = check(serve(**FAST).url, "--context 4k")
    assert done.status == 0 and list(done.statuses.values()) == ["pass"] * 13


def test_progress_names_each_check_and_one_that_takes_long(serve, monkeypatch):
    monkeypatch.setattr("vllm_ds4_overlay.client.check.suite._REMINDER_S", 0.01)
    done = check(serve(**FAST | {"ttft_s": 0.05}).url, "--only answers,draft")
    assert "[1/2] answers: still running" in done.err and done.err.endswith("[2/2] draft: pass\n")


def test_what_a_server_cannot_show_is_skipped_and_not_passed(serve):
    done = check(serve(**FAST, vllm=False, fault="no-details").url, "--context 2k --max-tokens 200")
    skipped = {name for name, status in done.statuses.items() if status == "skip"}
    assert (done.status, skipped) == (0, {"session-cache", "draft"})


@pytest.mark.parametrize(
    ("fault", "names"),
    [
        ("wrong-answer", "answers"),
        ("markup-in-stream", "tools auto-tools"),
        ("markup-when-whole", "tools auto-tools"),
        ("cut-arguments", "tools auto-tools"),
        ("no-auto-tools", "auto-tools"),
        ("no-reasoning-parser", "reasoning literal-think"),
        ("answer-in-reasoning", "reasoning literal-think"),
        ("reasoning-dropped", "reasoning"),
        ("think-eats-text", "literal-think"),
        ("sliding-window", "needles session-recall"),
        ("swapped-sessions", "session-recall"),
        ("one-session", "session-cache"),
    ],
)
def test_a_fault_fails_its_check(serve, fault, names):
    done = check(serve(**FAST, fault=fault).url, "--context 2k --max-tokens 200")
    assert (done.status, failed(done)) == (1, set(names.split()))


def test_a_reply_that_is_cut_off_fails_though_it_holds_the_answer(serve):
    done = check(serve(**FAST, fault="never-stops").url, "--context 2k --max-tokens 200")
    assert set(done.statuses) - failed(done) == {"session-cache", "draft"}


def test_missed_needles_are_named_by_depth(serve):
    done = cli(f"check --only needles --url {serve(**FAST, fault='sliding-window').url}")
    assert "missed at 1%, 3%, 5%, 10% in 32," in done.out


@pytest.mark.parametrize("acceptance", [(0.25, 0.05), (0.75, 0.5, 0)])
def test_a_broken_draft_fails(serve, acceptance):
    assert failed(check(serve(**FAST | {"acceptance": acceptance}).url, "--only draft")) == {
        "draft"
    }


def test_a_failed_request_fails_its_check_and_the_rest_still_run(serve):
    done = cli(f"check --only answers,tools --url {serve(fault='error').url}")
    assert done.status == 1 and done.out.count("answered 500") == 2
    assert "\x1b" not in done.out and "[bold]" in done.out


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        (None, "prefill differs by 0.000"),
        ("skewed", "prefill differs by 0.300"),
        ("skewed-decode", "decode differs by 0.300"),
        ("wrong-when-long", "the long prompt differs"),
        ("nan", "no finite"),
        ("other-tokenizer", "tokenize differently"),
    ],
)
def test_a_recording_tells_the_same_model_from_another(serve, fault, detail):
    assert check(serve().url, "--record r --context 1k").statuses == {"record": "pass"}
    done = check(serve(fault=fault).url, "--against r")
    assert done.status == bool(fault) and detail in done.json["checks"][0]["detail"]


def test_the_limit_follows_the_recorded_servers_own_noise(serve):
    server = serve(fault="noisy")
    check(server.url, "--record r --context 1k")
    assert json.loads(Path("r").read_text())["noise"]["prefill"] > 0.1
    assert check(server.url, "--against r").status == 0
    assert check(server.url, "--against r --tolerance 0.05").status == 1


tops = st.dictionaries(st.sampled_from("abcdefgh"), st.floats(-9999, 0), min_size=1, max_size=6)


@given(tops, tops)
def test_distance_is_symmetric_and_zero_from_itself(a, b):
    assert distance(a, a) == 0 and distance(a, b) == pytest.approx(distance(b, a))


def test_lists_that_share_no_token_are_far_apart():
    assert distance({"a": -0.1, "b": -3}, {"c": -0.1, "d": -3}) > 2
