"""`--record` and `--against` judge every passage's decode steps: alone, batched and sampled."""

import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.bench.commands import check
from tests.support.bench.fake_model import tokenize
from tests.support.check.servers import Scoring, Step
from vllm_ds4_overlay.client.check.logprobs import TEXTS

RECORD = "--record r --context 1k"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "r"
    with Scoring() as server:
        assert check(server.url, "--context 1k --record", path).status == 0
    return path


def when(condition, spoil=Step.garble):
    return lambda step: condition(step) and spoil(step)


def stray(step):
    step.token = 5000


def third(step):
    step.token = list(step.row)[2]


def flips_then_garbles(step):
    if step.index:
        step.garble()
    elif step.context == len(tokenize(TEXTS[0])):
        step.flip()


IN_A_BATCH = when(lambda step: step.batched)
NULL_ROWS = when(lambda step: step.index, lambda step: setattr(step, "row", None))
BAD_SAMPLER = when(lambda step: step.sampled, stray)


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (IN_A_BATCH, "in a batch, passage"),
        (when(lambda step: step.batched and step.long), "in a batch, the long prompt"),
        (when(lambda step: step.sampled), "sampled tokens"),
        (BAD_SAMPLER, "sampled tokens"),
        (flips_then_garbles, "passage 1 has nothing like the recorded token at step 3"),
        (Step.flip, "only 0 of 32 steps"),
        (NULL_ROWS, "left tokens or their log-probabilities out"),
        (when(lambda step: step.long and step.index >= 16), "at step 17"),
        (when(lambda step: step.index == 20, third), "at step 21"),
        (when(lambda s: s.long and s.index >= 26, lambda s: s.shift(0.3)), "a run of steps"),
    ],
)
def test_broken_decoding_disagrees(start, recording, spoil, detail):
    done = check(start(Scoring(spoil=spoil)).url, "--against", recording)
    assert done.status == 1 and detail in done.out


def test_a_sound_server_that_flips_near_ties_is_compared_to_the_end(start, recording):
    server = start(Scoring(spoil=when(lambda step: step.context % 16 == 0, Step.flip)))
    done = check(server.url, "--against", recording)
    resumed = [body for body in server.requests if body["max_tokens"] not in (1, 32)]
    compared = int(re.search(r"decode differs by \S+ over (\d+)", done.out)[1])
    assert done.status == 0 and resumed and compared >= 4 * 28


@pytest.mark.parametrize(
    "spoil",
    [IN_A_BATCH, when(lambda step: step.batched, lambda s: s.shift(0.5)), NULL_ROWS, BAD_SAMPLER],
)
def test_a_broken_server_is_not_recorded(start, spoil):
    assert check(start(Scoring(spoil=spoil)).url, RECORD).statuses == {"record": "fail"}
    assert not list(Path().iterdir())


def test_a_released_recordings_noise_cannot_lift_the_limit_past_the_ceiling(serve):
    released = json.loads((ROOT / "tests/released/0.1.0/logprobs.json").read_text())
    Path("r").write_text(json.dumps(released | {"noise": {"prefill": 2.5, "decode": 2.5}}))
    assert check(serve().url, "--against r").status == 0
    done = check(serve(fault="skewed").url, "--against r")
    assert done.status == 1 and "limit 0.250" in done.out


def test_a_recording_without_decode_rows_passes_nothing(start, recording):
    document = json.loads(recording.read_text())
    document["passages"][-1]["scores"]["top_logprobs"][1:] = [None] * 31
    Path("r").write_text(json.dumps(document))
    done = check(start(Scoring()).url, "--against r")
    assert done.status == 1 and "the long prompt gave only 0" in done.out


def test_a_context_that_the_recording_lacks_is_refused(start, recording):
    url = start(Scoring()).url
    assert check(url, "--context 1k --against", recording).status == 0
    done = check(url, "--context 128k --against", recording)
    assert done.status == 2 and "not 131,072" in done.err


def test_a_tolerance_without_a_comparison_is_refused(serve):
    assert check(serve().url, "--tolerance 0.1").status == 2


def test_a_file_that_appeared_meanwhile_is_kept_and_named(start):
    server = start(Scoring(spoil=when(lambda s: s.sampled, lambda _: Path("r").write_text("mine"))))
    done = check(server.url, RECORD)
    assert done.status == 1 and "cannot save r: File exists" in done.out
    assert Path("r").read_text() == "mine"


def test_a_killed_recording_leaves_no_file(start):
    asked = threading.Event()
    server = start(Scoring(spoil=lambda _: asked.set()))
    command = [Path(sys.executable).with_name("vllm-ds4"), "check", "--url", server.url]
    with subprocess.Popen([*command, *RECORD.split()]) as process:
        assert asked.wait(60)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not list(Path().iterdir())
