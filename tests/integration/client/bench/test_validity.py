"""Every rule that rejects a result, and what the file records."""

import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.bench.commands import bench, check, cli
from vllm_ds4_overlay.client import records
from vllm_ds4_overlay.client.bench import outliers
from vllm_ds4_overlay.client.bench.kinds import decode
from vllm_ds4_overlay.client.bench.outliers import FACTOR

CODING = "coding --repeats 3 --max-tokens 100"
DECODE = "decode --contexts 0 --concurrency 2 --warmup 0 --repeats 1 --window 0.5"
JIT = "WARNING [jit_monitor.py:143] Triton kernel JIT compilation during inference: _topk.\n"
START = (
    "INFO [startup.py:96] non-default args: {'api_key': ['s3cret'], 'tensor_parallel_size': 3}\n"
    "\x1b[0;36m(Worker)\x1b[0m INFO [building.py:51] DS4 plan for the target, TP 3: heads 72\n"
    "INFO [communicator.py:34] DS4 all-reduce on 3 ranks: one-shot below 256 KiB\n"
)


def at_request(number, action=lambda: None, **changes):
    """Changes the server when that request, counted from one, arrives."""

    def before_chat(server, _):
        if len(server.requests) == number:
            action()
            vars(server).update(changes)

    return before_chat


def append(text):
    with Path("log").open("a") as log:
        log.write(text)


@pytest.mark.parametrize("vllm", [True, False])
def test_a_cached_cold_prompt_is_rejected_and_kept(serve, vllm):
    done = bench(serve(fault="cached", vllm=vllm).url, "prefill --contexts 2k --repeats 1 -o r")
    (cell,) = json.loads(Path("r").read_text())["cells"]
    assert (done.status, done.rules, done.json["valid"]) == (1, [["cached"]], False)
    assert "prefill_tok_s" not in cell and cell["samples"][0]["prefill_tok_s"] > 0


def test_a_cached_tg_warmup_rejects_the_result(serve):
    done = bench(serve(fault="cached").url, "tg --context 1k --max-tokens 30")
    assert done.status == 1 and done.json["rejected"][0]["rule"] == "cached"


def test_the_metrics_tell_of_the_cache_when_usage_does_not(serve):
    done = bench(serve(fault="no-details").url, "tg --context 1k --max-tokens 30")
    assert all(sample["cached_tokens"] > 1000 for sample in done.samples)


@pytest.mark.parametrize("contexts", ["64k", "64,64k"])
def test_a_lone_long_prompt_is_judged_by_the_warmup(serve, monkeypatch, contexts):
    def slow_at_8k(server, body):
        server.ttft_s = 1.5 if 10_000 < len(body["messages"][0]["content"]) < 100_000 else 0

    monkeypatch.setattr(outliers, "FACTOR", FACTOR)
    monkeypatch.setattr("vllm_ds4_overlay.client.bench.kinds.prefill._SHORTEST_JUDGED", 1 << 30)
    done = bench(serve(before_chat=slow_at_8k).url, f"prefill --contexts {contexts} --repeats 1")
    assert (done.status, done.rules[-1]) == (1, ["outlier"])


@pytest.mark.parametrize(
    "line",
    [
        "prefill --contexts 2k --repeats 1",
        "tg --context 2k --max-tokens 10",
        "decode --contexts 2k --concurrency 1 --warmup 0 --repeats 1 --window 0.1",
    ],
)
def test_a_prompt_that_the_server_cut_short_is_rejected(serve, line):
    done = bench(serve(fault="truncates").url, line)
    assert done.status == 1 and "read 512 of about 2,048" in done.out


def test_a_key_that_an_error_in_the_stream_quotes_is_hidden(serve):
    done = bench(serve(fault="error-event", key="s3cret").url, f"{CODING} --api-key s3cret")
    assert "for key <secret>" in done.out and "s3cret" not in done.out + done.err


@pytest.mark.parametrize("line", ["bench coding --repeats 1 --settle 0 -o", "check --record"])
def test_a_second_run_cannot_take_the_file_of_one_in_progress(serve, line):
    with records.claimed(Path("r")):
        done = cli(f"{line} r --url {serve().url}")
    assert done.status == 2 and "exists" in done.err and not Path("r").exists()


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        *((fault, "failed") for fault in ("error", "error-event", "cut", "frozen")),
        ("buffered", "burst"),
    ],
)
def test_a_request_that_goes_wrong_rejects_its_sample(serve, fault, rule):
    server = serve(before_chat=at_request(4, fault=fault), tok_s=1000)
    done = bench(server.url, f"{CODING} --timeout {3 if fault == 'frozen' else 60}")
    assert (done.status, done.rules[-1]) == (1, [rule])
    assert done.json["cells"][0]["rejected"] and "\x1b" not in done.err


def test_without_usage_chunks_are_not_counted_instead(serve):
    done = bench(serve(vllm=False, fault="no-usage").url, CODING)
    assert (done.status, done.json["cells"]) == (1, [])
    assert "no usage" in done.json["rejected"][0]["reason"]


@pytest.mark.parametrize(("fault", "rule"), [("cut", "failed"), ("buffered", "burst")])
def test_a_stream_that_goes_wrong_rejects_its_window(serve, fault, rule):
    assert bench(serve(fault=fault).url, f"{DECODE} --max-tokens 50").rules == [[rule]]


def test_a_window_that_began_before_its_load_is_rejected(serve):
    done = bench(serve(ttft_s=60).url, f"{DECODE} --load-timeout 0.1")
    assert "method" in done.rules[0]


def test_a_client_that_is_the_limit_says_so(serve, monkeypatch):
    monkeypatch.setattr(decode, "_BUSIEST_CLIENT", 0)
    assert bench(serve().url, DECODE).rules == [["client"]]


@pytest.mark.parametrize("sign", ["start time", "counters", "log"])
def test_a_restart_rejects_every_later_sample(serve, sign):
    append(START)
    server = serve()
    server.before_chat = {
        "start time": at_request(3, started=time.time()),
        "counters": at_request(3, lambda: server.counts.update(tokens=-150)),
        "log": at_request(3, lambda: Path("log").write_text("INFO: Started server process [7]\n")),
    }[sign]
    assert bench(server.url, f"{CODING} --server-log log").rules[1:] == [["restarted"]] * 2


@pytest.mark.parametrize(
    ("request_number", "line", "rejected"),
    [
        (1, JIT, [False] * 3),
        (3, JIT, [False, True, False]),
        (3, "No available block in 60 seconds (e.g. compilation, quantization).\n", [False] * 3),
    ],
)
def test_only_compilation_after_the_warmup_is_rejected(serve, request_number, line, rejected):
    append(START + JIT)
    server = serve(before_chat=at_request(request_number, lambda: append(line)))
    done = bench(server.url, f"{CODING} --server-log log")
    assert ["compiled" in rules for rules in done.rules] == rejected


def test_the_file_records_the_latest_start_and_no_secret(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    append(START.replace("the target", "the draft") + START)
    line = f"{CODING} --server-log log --profile 3x-rtxpro6000 --set MAX_NUM_SEQS=7 --label a=b"
    done = bench(serve(key="s3cret").url, line)
    facts = done.json["server"]
    assert facts["target_plan"] == "TP 3: heads 72" and "draft_plan" not in facts
    assert facts["routes"] == "all-reduce on 3 ranks: one-shot below 256 KiB"
    assert facts["arguments"] == {"tensor_parallel_size": "3"} and facts["labels"] == {"a": "b"}
    assert facts["profile"]["flags"]["--max-num-seqs"] == "7"
    assert "s3cret" not in done.out + done.err


def test_no_secret_of_a_flag_a_label_a_body_or_the_log_reaches_the_result(serve):
    Path("p.env").write_text(
        "TP=3\nHF_TOKEN=canary-token\nEXTRA_ARGS=--otlp-traces-endpoint "
        """https://me:canary-login@127.0.0.1/v1 --kv-transfer-config '{"password":"canary-json"}'"""
    )
    append(START)
    late = "x" * 215 + " JIT compiling canary-token\n"  # it lies across the excerpt's cut
    server = serve(before_chat=lambda *_: append(late))
    line = f"{CODING} --server-log log --profile p.env --label HF_TOKEN=canary-label --extra-body"
    done = bench(server.url, line, '{"user": {"api_key": "canary-body"}}')
    assert "compiled" in done.rules[0] and "@127.0.0.1/v1" in done.out
    assert server.requests[0]["user"] == {"api_key": "canary-body"}
    assert "canary" not in done.out + done.err


def test_the_profiles_key_goes_with_every_request_whatever_the_shell_has(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "another-server's")
    server, profile = serve(key="s3cret"), "--profile 3x-rtxpro6000 --set API_KEY=s3cret"
    assert bench(server.url, f"prefill --contexts 64 --repeats 1 {profile}").samples
    assert check(server.url, f"--context 64 --only needles --record r {profile}").statuses
    assert server.refusals == []


def test_a_client_needs_no_key_in_the_profile_of_a_public_server(serve):
    line = f"{CODING} --profile 3x-rtxpro6000 --set HOST=0.0.0.0 --api-key s3cret"
    assert bench(serve(key="s3cret").url, line).samples


@pytest.mark.parametrize("remote", [False, True])
def test_host_facts_need_the_servers_own_process_and_not_just_a_local_address(serve, remote):
    assert ("host" in bench(serve(remote=remote).url, CODING).json["server"]) is not remote


def test_a_starting_server_is_waited_for_and_then_left_to_settle(serve):
    server = serve(fault="loading")
    done = bench(server.url, f"{CODING} --wait 60", settle=1)
    assert done.status == 0 and "Waiting" in done.err
    assert server.timings[0].received > server.ready + 0.99


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_keeps_its_finished_samples(serve, stop):
    frozen = threading.Event()
    server = serve(before_chat=at_request(4, frozen.set, fault="frozen"))
    command = [Path(sys.executable).with_name("vllm-ds4"), "bench", *CODING.split(), "-o", "r"]
    with subprocess.Popen(
        [*command, "--url", server.url, "--settle", "0", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: [signal.signal(s, signal.SIG_DFL) for s in (signal.SIGINT, stop)],
    ) as process:
        assert frozen.wait(60)
        process.send_signal(stop)
        out, err = process.communicate(timeout=60)
    saved = json.loads(Path("r").read_text())
    assert process.returncode == 130 and b"Traceback" not in err and json.loads(out) == saved
    assert not saved["complete"] and len(saved["cells"][0]["samples"]) == 2
