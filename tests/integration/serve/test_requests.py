"""Many kinds of request against one real `vllm serve` at TP3, on default settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_ds4_overlay.lab.demo.server import MODEL_NAME, random_prompt

pytestmark = pytest.mark.serve
VOCAB, CHUNK = 640, 96


@pytest.fixture(scope="module")
def server(serve, checkpoint):
    with serve(checkpoint(), 3, "sm120", ["--max-num-batched-tokens", str(CHUNK)]) as server:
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
        completions = list(pool.map(lambda prompt: server.complete(prompt, 6), prompts))
    assert worst_error(checkpoint(), *completions) < 0.07


@pytest.mark.parametrize("sampling", [{"temperature": 2.0}, {"temperature": 2.0, "top_p": 0.99}])
def test_sampling_is_right_and_never_picks_a_padded_id(server, checkpoint, worst_error, sampling):
    # A padded id would have logit 0, and 128 of them would take a ninth of these draws.
    def sample(seed):
        return server.complete(random_prompt(12, VOCAB), 12, seed=seed, **sampling)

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
