"""`vllm-ds4 serve simulator`, to the answer of a request."""

import re
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.support.launch.commands import COMMAND, environment, free_port, run
from vllm_ds4_overlay.base.session import stop_session
from vllm_ds4_overlay.lab.demo.server import Server, random_prompt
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
                [
                    COMMAND,
                    "serve",
                    "simulator",
                    *keys,
                    f"NODE_RANK={node}",
                    "--",
                    "--max-logprobs=-1",
                ],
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
    return Server(None, client, None).complete(random_prompt(12, 640), 3)


def assert_kv_tokens_as_planned(keys, log):
    logged = re.search(r"KV cache size: ([\d,]+) tokens", log.read_text())[1]
    planned = estimate_of(read_deployment(load_profile("simulator", keys)), ())
    assert logged == f"{planned.kv_tokens:,}"


@pytest.fixture(scope="module")
def pipeline(checkpoint, tmp_path_factory):
    """What two nodes answered and logged, and what became of a second start beside them."""
    keys = [f"MODEL={checkpoint('dspark')}", "KV_CACHE_MEMORY=100MiB", "MODE=dspark", "TP=1"]
    keys += ["PP=2", "NNODES=2", f"EXTRA_ARGS=--additional-config.password {PASSWORD}"]
    with served(tmp_path_factory.mktemp("serve"), keys, nodes=2) as (client, keys, logs):
        return SimpleNamespace(
            keys=keys,
            logs=logs,
            answer=answer(client),
            stranger=client.post("/v1/completions", json=REQUEST, headers={"Authorization": "no"}),
            second=run("serve", "simulator", *keys),
        )


def test_two_nodes_serve_a_pipeline_split_by_bytes_with_the_planned_cache(pipeline):
    texts = [log.read_text() for log in pipeline.logs]
    # vLLM alone would cut 2 and 2, through the three layers that DSpark reads.
    assert "| model.layers.[0].attn" in texts[0]
    assert len({re.search(r"with settings (\w+)", text)[1] for text in texts}) == 1
    assert_kv_tokens_as_planned(pipeline.keys, pipeline.logs[0])


def test_the_pipelines_answer_is_that_of_transformers(pipeline, checkpoint):
    from vllm_ds4_overlay.lab.demo.oracle import TOLERANCE, Oracle

    errors = Oracle(checkpoint("dspark")).errors(pipeline.answer)
    print(errors)
    assert len(errors) == 3 and max(errors) < TOLERANCE


def test_the_key_is_asked_for_and_no_secret_reaches_a_log(pipeline):
    log = "".join(log.read_text() for log in pipeline.logs)
    assert pipeline.stranger.status_code == 401
    assert "'additional_config': {'password': '<secret>'}" in log
    assert [word for word in (KEY, PASSWORD, "DS4_FLAG") if word in log] == []


def test_a_second_start_is_harmless(pipeline):
    second = pipeline.second
    assert second.returncode == 1
    assert "may be running already" in second.stderr and "nothing was started" in second.stderr


@pytest.mark.thorough
def test_one_node_gives_the_pipelines_answer(checkpoint, tmp_path, pipeline):
    keys = [f"MODEL={checkpoint('dspark')}", "KV_CACHE_MEMORY=100MiB"]
    with served(tmp_path, keys) as (client, keys, logs):
        assert answer(client).errors(pipeline.answer.logprobs)[0] < 0.07
    assert_kv_tokens_as_planned(keys, logs[0])
