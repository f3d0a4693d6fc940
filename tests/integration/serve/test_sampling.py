"""Sampling with a draft, as the profiles do: the tokens follow the target's distribution."""

import shutil

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.lab.demo.oracle import Oracle
from vllm_ds4_overlay.lab.demo.run import speculative_flags
from vllm_ds4_overlay.lab.demo.server import MODEL_NAME, Completion, random_prompt

pytestmark = pytest.mark.serve
PROMPT, STREAMS, TOKENS = random_prompt(4, 640), 16, 14
LIMIT = 3.5  # standard deviations, which a right sampler exceeds for one seed in 2,000
SHALLOW = {
    Draft.MTP: {"num_hidden_layers": 1, "compress_ratios": [0, 0]},
    Draft.DSPARK: {
        "num_hidden_layers": 3,
        "compress_ratios": [0] * 6,
        "dspark_target_layer_ids": [0, 1, 2],
    },
}


def sample(server):
    request = {"model": MODEL_NAME, "prompt": PROMPT, "n": STREAMS, "max_tokens": TOKENS}
    request |= {"temperature": 1, "seed": 0, "ignore_eos": True, "return_token_ids": True}
    reply = server.client.post("/v1/completions", json=request).raise_for_status()
    return [Completion(PROMPT, choice["token_ids"], [], 0) for choice in reply.json()["choices"]]


def deviations(oracle, completions):
    """Two scores that are standard normal if each token was drawn from the oracle's distribution.

    One is for the tokens' log-probabilities. The other is for their ids, which ranks hold in order.
    """
    logprobs = torch.cat([oracle.logprobs(completion) for completion in completions]).double()
    drawn = torch.tensor([token for completion in completions for token in completion.tokens])
    scores = []
    for values in (logprobs, torch.arange(640.0).expand_as(logprobs)):
        centred = values - (logprobs.exp() * values).sum(-1, keepdim=True)
        spread = (logprobs.exp() * centred.square()).sum().sqrt()
        scores.append((centred.gather(1, drawn[:, None]).sum() / spread).item())
    print("deviations", scores)
    return scores


def acceptance(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    totals = {sample.name: sample.value for family in families for sample in family.samples}
    accepted, proposed = (
        totals[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("accepted", "draft")
    )
    return accepted / proposed


@pytest.mark.parametrize(
    "draft", [Draft.MTP, pytest.param(Draft.DSPARK, marks=pytest.mark.thorough)]
)
def test_sampled_tokens_follow_the_target_and_a_biased_draft_would_show(
    serve, checkpoint, tmp_path, draft
):
    source = checkpoint(draft, moe_intermediate_size=384, num_hash_layers=1, **SHALLOW[draft])
    folder, switch = shutil.copytree(source, tmp_path / "model"), tmp_path / "bias"
    tensors = load_file(source / "model.safetensors")
    # With flatter logits, a random draft's first proposal is accepted about half the time.
    tensors["head.weight"] = tensors["head.weight"] / 2
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    flags = [
        *speculative_flags(draft, draft_sample_method="probabilistic"),
        *("--max-num-seqs", str(STREAMS)),
        *("--worker-extension-cls", "tests.support.serve.biased_draft.BiasedDraft"),
    ]
    env = {"BIAS_SWITCH": str(switch)}
    with serve(folder, 3, "sm120", flags, env) as server:
        right = sample(server)
        assert "DS4 plan for the draft" in server.log()
        assert 0.1 < acceptance(server) < 0.9
        switch.touch()
        biased = sample(server)
    oracle = Oracle(folder)
    assert max(map(abs, deviations(oracle, right))) < LIMIT
    assert max(map(abs, deviations(oracle, biased))) > LIMIT
