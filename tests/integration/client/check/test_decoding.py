"""A PASS means that decoding was judged: long, batched and sampled. A sound server still passes."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bench.commands import bench, check, cli
from tests.support.check.servers import FAST, Chatting
from vllm_ds4_overlay.client.check.base import garbled, holds
from vllm_ds4_overlay.client.check.decoding import Counting
from vllm_ds4_overlay.client.reply import Reply

SMALL = "--context 1k --max-tokens 200"
COUNTING = "long-reply sampled batch long-batch"


def is_long(body):
    return len(body["messages"][0]["content"]) > 2000


def salad(answer):
    answer.content = "river the of 7 quiet, engine"


def in_a_batch(server, body, answer):
    if server.counts["running"] > 1:
        salad(answer)


def in_a_long_batch(server, body, answer):
    if is_long(body):
        in_a_batch(server, body, answer)


def when_sampled(server, body, answer):
    if body["temperature"]:
        salad(answer)


def loops_late(server, body, answer):
    if len(answer.content) > 80:
        answer.content = answer.content[:80] + " the" * 50


def loops_after_a_long_prompt(server, body, answer):
    if is_long(body):
        answer.content += " the" * 20


WORDS = " ".join(
    f"{a}{b}" for a in ("riv", "qui", "und", "pap", "eng") for b in "abcdefghijklmnopqr"
)


def rambles_after_a_long_prompt(server, body, answer):
    if "What is the code" in body["messages"][-1]["content"]:
        answer.content += f" {WORDS[:150]}"


def reasons_in(text):
    return lambda server, body, answer: setattr(answer, "reasoning", answer.reasoning and text)


@pytest.mark.parametrize(
    ("spoil", "names"),
    [
        (in_a_batch, "batch long-batch"),
        (in_a_long_batch, "long-batch"),
        (when_sampled, "sampled batch long-batch"),
        (loops_late, f"{COUNTING} draft"),
        (loops_after_a_long_prompt, "long-reply long-batch needles session-recall"),
        (reasons_in("river the of quiet engine under paper"), "reasoning"),
        (reasons_in("17 * 23 \N{ARABIC LETTER TEH}"), "reasoning literal-think"),
        (rambles_after_a_long_prompt, "needles session-recall"),
        (reasons_in(f"17 * 23. {WORDS}"), "reasoning"),
        (reasons_in("17 * 23 is" + " is" * 20), "reasoning literal-think"),
    ],
)
def test_broken_decoding_fails(start, spoil, names):
    done = check(start(Chatting(**FAST, spoil=spoil)).url, SMALL)
    failed = {name for name, status in done.statuses.items() if status == "fail"}
    assert (done.status, failed) == (1, set(names.split()))


def test_a_server_that_never_batches_does_not_pass_as_batched(serve):
    url = serve(**FAST, slots=1).url
    done = check(url, f"{SMALL} --only batch,sampled")
    assert (done.status, done.statuses) == (1, {"batch": "fail", "sampled": "pass"})
    meant = check(url, f"{SMALL} --only batch --profile 3x-rtxpro6000 --set MAX_NUM_SEQS=1")
    assert meant.statuses == {"batch": "skip"}


def test_a_server_that_hangs_fails(serve, monkeypatch):
    monkeypatch.setattr("vllm_ds4_overlay.client.check.base._SILENCE_S", 0.1)
    monkeypatch.setattr("vllm_ds4_overlay.client.check.base.SLOWEST_PREFILL_TOK_S", 1e6)
    done = check(serve(**FAST | {"ttft_s": 2}).url, f"{SMALL} --only answers")
    assert done.statuses == {"answers": "fail"} and "stayed silent" in done.out


def test_sampling_that_was_turned_off_does_not_pass(serve):
    done = check(serve(**FAST).url, "--only sampled --extra-body", '{"temperature": 0}')
    assert done.statuses == {"sampled": "skip"}


def reply_of(text):
    return Reply(finish_reason="stop", _content=[text])


TASK = Counting(range(301, 351), 758_068)
NUMBERS = [str(number) for number in TASK.numbers]


@pytest.mark.parametrize(
    "text",
    [
        f"{','.join(NUMBERS)}\n758068",
        f"From 301 to 350:\n\n{', '.join(NUMBERS)}.\n\nThe code of Aspen is **758,068**.",
        f"{', '.join(NUMBERS[:-1])}, and 350  \n758 068",
        "```\n" + ",\n".join(NUMBERS) + "\n```\n758068",
    ],
)
def test_a_right_count_passes_in_any_usual_dress(text):
    assert TASK.fault(reply_of(text)) is None


@settings(derandomize=True)
@given(st.integers(2, 49), st.sampled_from(["", "77", "the", "\N{CJK UNIFIED IDEOGRAPH-6781}"]))
def test_one_wrong_number_fails_and_is_named(place, instead):
    text = ", ".join([*NUMBERS[:place], instead, *NUMBERS[place + 1 :], "758068"])
    assert f"where {NUMBERS[place]} belongs" in TASK.fault(reply_of(text))


@pytest.mark.parametrize("end", ["758069", "1,758,068.5", "758068 " + " ".join(NUMBERS[::-1] * 2)])
def test_a_count_must_end_with_its_own_code(end):
    assert "the code is 758068" in TASK.fault(reply_of(f"{', '.join(NUMBERS)}\n{end}"))


@pytest.mark.parametrize("text", ["1,391", "391.5", "3910", "0.391"])
def test_part_of_a_number_is_not_the_answer(text):
    assert not holds(text, "391")


@pytest.mark.parametrize(
    "text",
    [
        f"# {'-' * 100}\n{' ' * 48}x = 10_000_000_000",
        "17 \N{MULTIPLICATION SIGN} 23 \N{RIGHTWARDS ARROW} 391 \N{CHECK MARK} 计算完毕。",
    ],
)
def test_sound_text_is_not_taken_for_junk(text):
    assert garbled(reply_of(text)) is None


def test_a_code_may_have_a_comma(start):
    def grouped(server, body, answer):
        answer.content = re.sub(r"(\d{3})(\d{3})", r"\1,\2", answer.content)

    server = start(Chatting(**FAST, spoil=grouped))
    assert check(server.url, f"{SMALL} --only needles,sessions,long-reply").status == 0


@pytest.fixture
def _no_pause(monkeypatch):
    monkeypatch.setattr("vllm_ds4_overlay.client.endpoint._FIRST_PAUSE_S", 0.01)


def once(status):
    return lambda server, path: "chat" in path and not server.refusals and status


@pytest.mark.usefixtures("_no_pause")
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_by_check_and_never_by_bench(start, status):
    server = start(Chatting(**FAST, refuse=once(status)))
    assert check(server.url, "--only answers").status == 0 and server.refusals
    server.refusals.clear()
    done = bench(server.url, "coding --repeats 1 --max-tokens 10")
    assert done.status == 1 and f"answered {status}" in done.out + done.err


@pytest.mark.usefixtures("_no_pause")
def test_a_server_that_stays_busy_fails_and_is_waited_for_once(start, monkeypatch):
    monkeypatch.setattr("vllm_ds4_overlay.client.check.suite._PATIENCE_S", 0.02)
    server = start(Chatting(refuse=lambda *_: 429))
    done = check(server.url, "--only answers,tools")
    assert done.statuses == {"answers": "fail", "tools": "fail"} and len(server.refusals) == 4


@pytest.mark.parametrize(
    ("acceptance", "more", "status"),
    [
        ((0.75, 0.52, 0.35, 0.23, 0.15), "", "pass"),
        ((0.55, 0.02, 0.01, 0.01, 0.01), "", "fail"),
        ((0.75, 0.5), "", "fail"),
        ((), "", "fail"),
        ((), "--set EXTRA_ARGS=--disable-log-stats", "skip"),
    ],
)
def test_the_draft_is_the_one_that_the_profile_names(serve, acceptance, more, status):
    server = serve(**FAST | {"acceptance": acceptance})
    done = check(server.url, f"--only draft --profile 3x-rtxpro6000-dspark {more}")
    assert done.statuses == {"draft": status}


def test_metrics_that_fail_are_not_taken_for_none(start):
    def refuse(server, path):
        return path == "/metrics" and 503

    server = start(Chatting(**FAST, fault="no-details", refuse=refuse))
    done = check(server.url, f"{SMALL} --only draft,sessions")
    assert done.statuses == {"draft": "fail", "sessions": "fail"}


def test_a_rejected_key_of_a_profile_advises_a_restart(serve):
    done = cli(f"check --url {serve(key='old').url} --profile 3x-rtxpro6000 --set API_KEY=newer")
    assert done.status == 2 and "vllm-ds4 restart" in done.err and "VLLM_API_KEY" not in done.err
