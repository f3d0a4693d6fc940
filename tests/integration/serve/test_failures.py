"""A worker that dies or freezes fails requests. It never yields tokens."""

import json

import httpx
import psutil
import pytest

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.lab.demo.server import MODEL_NAME, Completion, random_prompt

pytestmark = pytest.mark.serve
PROMPT = random_prompt(12, 640)


def worker(server, rank):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return next(child for child in children if f"Worker_TP{rank}" in " ".join(child.cmdline()))


def test_a_killed_worker_ends_the_stream_after_right_tokens(serve, checkpoint, worst_error):
    """It is also the default run's check of TP5 and of the padded layout."""
    request = {
        "model": MODEL_NAME,
        "prompt": PROMPT,
        "max_tokens": 500,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": -1,
        "return_tokens_as_token_ids": True,
        "stream": True,
    }
    tokens, steps, failed = [], [], False
    with serve(checkpoint(), 5, "sm90", env={"DS4_LAYOUT": "padded"}) as server:
        assert "padded (512/512/512/512/0)" in server.log()
        victim = worker(server, 1)
        try:
            with server.client.stream("POST", "/v1/completions", json=request) as stream:
                for line in stream.iter_lines():
                    event = json.loads(line[6:]) if line.startswith("data: {") else {}
                    failed |= "error" in event
                    for report in (choice["logprobs"] for choice in event.get("choices", ())):
                        tokens += [int(token[9:]) for token in report["tokens"]]
                        steps += [
                            {int(t[9:]): p for t, p in s.items()} for s in report["top_logprobs"]
                        ]
                    if victim and len(tokens) >= 3:
                        victim = victim.kill()
        except httpx.TransportError:
            failed = True
    assert failed
    assert 3 <= len(tokens) < 500
    assert worst_error(checkpoint(), Completion(PROMPT, tokens, steps, 0)) < 0.07


def test_a_frozen_worker_fails_the_request_and_is_named(serve, checkpoint):
    folder = checkpoint(num_hidden_layers=1, num_hash_layers=1, compress_ratios=[0, 0])
    env = {"DS4_ALLREDUCE_TIMEOUT": "3", "DS4_ALLREDUCE_MAX_SIZE": "1MB"}
    with serve(folder, 3, "sm120", env=env) as server:
        frozen = worker(server, 2)
        frozen.suspend()
        with pytest.raises(Ds4Error, match="a request failed"):
            server.complete(PROMPT, 4)
        assert "rank 2 sent nothing" in server.log()
        frozen.kill()
