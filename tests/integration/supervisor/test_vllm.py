"""Real `vllm serve` at TP3 under the simulator."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.supervisor.harness import (
    PATIENCE_S,
    Supervised,
    complete,
    in_flight,
    is_open,
    living,
    until,
)
from vllm_ds4_overlay.supervisor.tree import mapped_by
from vllm_ds4_overlay.supervisor.tree import segments as all_segments

pytestmark = pytest.mark.serve


def segments_of(processes):
    return mapped_by(p.pid for p in processes) & all_segments().keys()


def start(service, checkpoint):
    keys = (f"MODEL={checkpoint()}", f"PORT={service.port}", "MAX_BATCHED=128")
    service.start(
        "--stall-timeout=6",
        "--backoff=0",
        "--stop-timeout=2",
        "simulator",
        *keys,
        TMPDIR=str(service.folder),
    )


@pytest.fixture(scope="class")
def serving(tmp_path_factory, checkpoint):
    with Supervised(tmp_path_factory.mktemp("supervised")) as service:
        start(service, checkpoint)
        service.ready(ranks=3)
        yield service


def freeze_a_worker(service, status):
    in_flight(service)
    psutil.Process(status["ranks"][1]["pid"]).suspend()


def kill(group, n):
    return lambda _, status: psutil.Process(status[group][n]["pid"]).kill()


FAULTS = {
    "frozen_worker": (freeze_a_worker, r"rank 1 \(pid \d+\) is frozen"),
    "killed_worker": (kill("ranks", 2), r"rank 2 .*exited; .*SIGKILL"),
    "killed_engine": (kill("engines", 0), "exited"),  # its API may go in the same instant
    "killed_api": (kill("nodes", 0), "signal 9"),
}


class TestOneService:
    def test_a_chunked_prefill_under_load_causes_no_restart(self, serving):
        before, lengths = serving.status(), (384, 10, 11, 12, 13, 14)
        with ThreadPoolExecutor(len(lengths)) as pool:  # more than its four sequences
            assert list(pool.map(lambda length: complete(serving, length, 2), lengths)) == [2] * 6
        after = serving.wait(lambda s: all(rank["state"] == "idle" for rank in s["ranks"]))
        assert after["restarts"] == before["restarts"]
        assert after["ranks"][2]["finished"] - before["ranks"][2]["finished"] > 384 / 128

    # Each restart takes 20 s. An engine's exit is found by the same rule as a worker's, and the
    # API's by the same as a stand-in's.
    @pytest.mark.parametrize(
        "name",
        [pytest.param(n, marks=[pytest.mark.thorough] * ("worker" not in n)) for n in FAULTS],
    )
    def test_it_answers_again_after_a_fault(self, serving, name):
        fault, reason = FAULTS[name]
        before, old = serving.status(), serving.tree()
        assert (segments := segments_of(old))
        fault(serving, before)
        after = serving.ready(before["restarts"] + 1, ranks=3)
        assert re.search(reason, after["last_failure"]["reason"])
        if name.startswith("killed"):
            assert (
                "SIGKILL" in Path(after["last_failure"]["log"]).read_text().rpartition("\n=== ")[2]
            )
        assert not living(old) and not segments & all_segments().keys()
        assert complete(serving, 4) == 1

    def test_a_stream_ends_whole_when_it_is_stopped(self, serving):
        """It comes last, since it ends the service."""
        request = {"prompt": [5, 6], "max_tokens": 16, "ignore_eos": True, "stream": True}
        request |= {"stream_options": {"include_usage": True}}
        url, tree = f"{serving.url}/v1/completions", serving.tree()
        with httpx.stream("POST", url, json=request, timeout=PATIENCE_S, trust_env=False) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            earlier = len(serving.output())  # the runs before this one have stopped too
            serving.process.terminate()
            until(lambda: "stopping engine client" in serving.output()[earlier:])
            late = httpx.post(url, json=request, timeout=PATIENCE_S, trust_env=False)
            *_, usage, done = lines
        assert late.status_code == 503
        assert '"completion_tokens":16' in usage and done == "data: [DONE]"
        assert serving.exit_status() == 0 and not living(tree)
        assert "mode=drain" in serving.output()


def test_a_stop_in_mid_start_leaves_nothing(service, checkpoint):
    start(service, checkpoint)
    segments = until(lambda: segments_of(service.tree()))
    until(lambda: len(service.tree()) >= 6)  # the agent, the API, the engine and workers
    tree = service.tree()
    assert service.status()["state"] == "starting"
    assert service.stop() == 0
    assert not living(tree) and not is_open(service.port)
    assert not segments & all_segments().keys()
