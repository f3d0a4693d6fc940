"""`vllm-ds4 serve simulator`, to the answer of a request."""

import re
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.support.launch.commands import COMMAND, environment, free_port, run
from vllm_ds4_overlay.base.session import stop_session
from vllm_ds4_overlay.launch.command import read_deployment
from vllm_ds4_overlay.launch.memory import estimate_of
from vllm_ds4_overlay.launch.profile import load_profile

pytestmark = pytest.mark.serve
KEY, PASSWORD = "test-key", "s3cret-value"
REQUEST = {"model": "tiny", "prompt": [5, 9, 200, 31], "max_tokens": 3, "temperature": 0}


@contextmanager
def served(scratch, keys, nodes=1):
    port = free_port()
    keys = [*keys, f"PORT={port}", f"MASTER_PORT={free_port()}", f"API_KEY={KEY}"]
    logs = [scratch / f"node{node}.log" for node in range(nodes)]
    with ExitStack() as stack:
        processes = []
        for node, log in enumerate(logs):
            process = subprocess.Popen(
                [COMMAND, "serve", "simulator", *keys, f"NODE_RANK={node}"],
                env=environment(),
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(stop_session, process)
            processes.append(process)
        url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {KEY}"}
        client = httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False)
        stack.enter_context(client)
        deadline = time.monotonic() + 600
        while not is_healthy(client):
            alive = all(process.poll() is None for process in processes)
            assert alive and time.monotonic() < deadline, [log.read_text()[-3000:] for log in logs]
            time.sleep(0.1)
        yield client, keys, logs


def is_healthy(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success


def answer(client):
    reply = client.post("/v1/completions", json=REQUEST | {"ignore_eos": True, "logprobs": 1})
    assert reply.raise_for_status().json()["usage"]["completion_tokens"] == 3
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"]


def assert_kv_tokens_as_planned(keys, log):
    logged = re.search(r"KV cache size: ([\d,]+) tokens", log.read_text())[1]
    planned = estimate_of(read_deployment(load_profile("simulator", keys)), ())
    assert logged == f"{planned.kv_tokens:,}"


@pytest.fixture(scope="module")
def on_one_node(checkpoint, tmp_path_factory):
    keys = [f"MODEL={checkpoint('dspark')}", "KV_CACHE_MEMORY=100MiB"]
    keys.append(f"EXTRA_ARGS=--additional-config.password {PASSWORD}")
    with served(tmp_path_factory.mktemp("serve"), keys) as (client, keys, logs):
        stranger = client.post("/v1/completions", json=REQUEST, headers={"Authorization": "no"})
        return answer(client), keys, logs[0], stranger, run("serve", "simulator", *keys)


def test_one_node_answers_only_with_the_key_and_has_the_planned_cache(on_one_node):
    _, keys, log, stranger, _ = on_one_node
    assert stranger.status_code == 401 and KEY not in log.read_text()
    assert_kv_tokens_as_planned(keys, log)


def test_a_password_in_a_flag_reaches_vllm_and_not_its_log(on_one_node):
    log = on_one_node[2].read_text()
    assert "'additional_config': {'password': '<secret>'}" in log
    assert PASSWORD not in log and "DS4_FLAG" not in log


def test_a_second_start_is_harmless(on_one_node):
    second = on_one_node[-1]
    assert second.returncode == 1
    assert "may be running already" in second.stderr and "nothing was started" in second.stderr


def test_two_nodes_serve_a_pipeline_split_by_bytes(checkpoint, tmp_path, on_one_node):
    keys = [f"MODEL={checkpoint('dspark')}", "KV_CACHE_MEMORY=100MiB", "MODE=dspark"]
    keys += ["TP=1", "PP=2", "NNODES=2"]
    with served(tmp_path, keys, nodes=2) as (client, keys, logs):
        assert answer(client)[0] == pytest.approx(on_one_node[0][0], abs=0.1)
    texts = [log.read_text() for log in logs]
    # vLLM alone would cut 2 and 2, through the three layers that DSpark reads.
    assert "| model.layers.[0].attn" in texts[0]
    assert len({re.search(r"with settings (\w+)", text)[1] for text in texts}) == 1
    assert_kv_tokens_as_planned(keys, logs[0])
