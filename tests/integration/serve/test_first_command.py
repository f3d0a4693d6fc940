"""Many kinds of request to `vllm serve MODEL --tensor-parallel-size 3`, with no parser flags."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.integration.client.bench import test_simulator
from tests.integration.client.bench.test_simulator import CALL, END_OF_TEXT, saying, token
from tests.support.bench.commands import check
from vllm_ds4_overlay.client.check.replies import LITERAL
from vllm_ds4_overlay.lab.demo.server import MODEL_NAME, random_prompt

pytestmark = pytest.mark.serve

model = test_simulator.model
THOROUGH = pytest.mark.thorough
VOCAB, CHUNK = 640, 96
KEY = "a-key-for-this-test"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(serve, model):
    flags = ["--max-num-batched-tokens", str(CHUNK)]
    with serve(model, 3, "sm120", flags, {"VLLM_API_KEY": KEY}) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def test_the_log_names_the_layout_its_reason_and_the_route(server):
    assert "routed experts rotated (768/640/640), because DeepGEMM" in server.log()
    assert "DS4 all-reduce on 3 ranks: host" in server.log()


def test_a_chunked_prefill_and_its_prefix_cache_hit_are_right(server, checkpoint, worst_error):
    prompt = random_prompt(3 * CHUNK, VOCAB)
    cold, warm = server.complete(prompt, 4), server.complete([*prompt[:-9], 1, 2, 3], 4)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 256)
    assert worst_error(checkpoint(), cold, warm) < 0.07


def test_concurrent_requests_are_right(server, checkpoint, worst_error):
    prompts = [random_prompt(length, VOCAB) for length in (9, 12, 40, 130)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        completions = list(pool.map(lambda prompt: server.complete(prompt, 4), prompts))
    assert worst_error(checkpoint(), *completions) < 0.07


@pytest.mark.parametrize(
    "sampling",
    # test_sampling.py samples without top_p.
    [{"temperature": 2.0, "top_p": 0.99}, pytest.param({"temperature": 2.0}, marks=THOROUGH)],
)
def test_sampling_is_right_and_never_picks_a_padded_id(server, checkpoint, worst_error, sampling):
    # A padded id would have logit 0, and 128 of them would take a ninth of these draws.
    def sample(seed):
        return server.complete(random_prompt(12, VOCAB), 8, seed=seed, **sampling)

    with ThreadPoolExecutor(4) as pool:
        completions = list(pool.map(sample, range(4)))
    tokens = [token for completion in completions for token in completion.tokens]
    assert max(tokens) < VOCAB
    assert len(set(tokens)) > len(tokens) / 2
    assert worst_error(checkpoint(), *completions) < 0.07


def test_prompt_log_probabilities_cover_the_real_vocabulary_alone(server):
    request = {"model": MODEL_NAME, "prompt": [9, 8, 7], "max_tokens": 1, "prompt_logprobs": -1}
    steps = server.client.post("/v1/completions", json=request).json()["choices"][0]
    assert [set(map(int, step)) for step in steps["prompt_logprobs"][1:]] == [set(range(VOCAB))] * 2


def post(server, route, **request):
    reply = server.client.post(route, json={"model": "tiny", "temperature": 0, **request})
    return reply.raise_for_status().json()["choices"][0]


def chat(server, **request):
    messages = [{"role": "user", "content": "?"}]
    return post(server, "/v1/chat/completions", messages=messages, **request)["message"]


@pytest.mark.parametrize(
    "name",
    [
        "auto-tools",
        "reasoning",
        *(pytest.param(n, marks=THOROUGH) for n in ("tools", "literal-think")),
    ],
)
def test_it_passes_the_checks_that_random_weights_can_be_steered_through(
    server, model, monkeypatch, name
):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    calling = {"logit_bias": {token(model, CALL): 50, END_OF_TEXT: 100}, "min_tokens": 1}
    answer = {"reasoning": "391", "literal-think": LITERAL}.get(name)
    steering = saying(model, answer) if answer else calling | {"max_tokens": 3}
    done = check(str(server.client.base_url), f"--only {name} --extra-body", json.dumps(steering))
    assert done.statuses == {name: "pass"}, done.out


def test_an_answer_keeps_its_tags_with_thinking_off(server):
    answer = "a<think>b</think>c"
    plain = {"chat_template_kwargs": {"thinking": False}, "max_tokens": 32}
    assert chat(server, structured_outputs={"choice": [answer]}, **plain)["content"] == answer


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"regex": "[0-9]{2}"}, "[0-9]{2}"),
        pytest.param(
            {"json": SCHEMA, "disable_any_whitespace": True},
            r'\{\s*"ok"\s*:\s*(true|false)\s*\}',
            marks=THOROUGH,
        ),
    ],
    ids=["choice", "regex", "json"],
)
def test_structured_output_holds_for_completions_and_chat(server, model, constraint, pattern):
    blanks = {token(model, blank): -100 for blank in "\u0120\u010a\u0109\u010d"}
    request = {"structured_outputs": constraint, "max_tokens": 24, "logit_bias": blanks}
    assert re.fullmatch(pattern, post(server, "/v1/completions", prompt="?", **request)["text"])
    message = chat(server, thinking_token_budget=1, **request)
    assert message["reasoning"] and re.fullmatch(pattern, message["content"])


def test_only_health_and_metrics_answer_without_the_key(server):
    routes = server.client.get("/openapi.json").json()["paths"]
    assert {"/invocations", "/tokenize", "/version"} <= routes.keys()
    routes |= {"/openapi.json": ["get"], "/docs": ["get"], "/unknown": ["get"]}
    with httpx.Client(base_url=server.client.base_url, trust_env=False) as keyless:
        statuses = {
            path: keyless.request(method, path, json={}).status_code
            for path, methods in routes.items()
            for method in methods
        }
    assert {p: s for p, s in statuses.items() if s != 401} == {"/health": 200, "/metrics": 200}
    assert server.client.post("/tokenize", json={"prompt": "?"}).status_code == 200
