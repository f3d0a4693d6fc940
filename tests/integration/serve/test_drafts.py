"""The drafts at TP3 and TP7, against stock vLLM's at TP1. transformers has no drafts."""

import shutil
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.lab.demo.run import speculative_flags
from vllm_ds4_overlay.lab.demo.server import ONLY_THE_SIMULATOR, random_prompt

pytestmark = pytest.mark.serve
TOKENS = 14


def make_predictable(tensors):
    """Edits a random checkpoint so that target and draft both choose by a wide margin.

    The target follows token t by t + 1. The draft agrees, except after every fourth token, whose
    embedding lies in the last 64 dimensions: it negates those, and so takes t for its twin.
    """
    embed = tensors["embed.weight"].float()
    vocab, hidden = embed.shape
    misread = torch.arange(vocab) % 4 == 3
    sign = torch.where(torch.arange(hidden) < hidden - 64, 1.0, -1.0)
    embed *= (sign < 0) == misread[:, None]
    twins = misread.nonzero().view(2, -1)
    embed[twins[1]] = -embed[twins[0]]
    embed = torch.nn.functional.normalize(embed) * hidden**0.5
    head = embed.roll(1, dims=0) * 2 / hidden**0.5
    edits = {"embed.weight": 2 * embed, "head.weight": head}
    if "mtp.0.e_proj.weight" in tensors:
        edits["mtp.0.e_proj.weight"] = torch.diag(sign)
        edits["mtp.0.e_proj.scale"] = torch.full((2, 2), 2.0)
    else:
        edits["mtp.2.markov_head.markov_w1.weight"] = embed * sign
        edits["mtp.2.markov_head.markov_w2.weight"] = 4 * head
    return tensors | {name: value.to(tensors[name].dtype) for name, value in edits.items()}


@dataclass
class Run:
    tokens: list[int]
    logits: list[torch.Tensor]
    drafts: float
    accepted: list[float]
    log: str


@pytest.fixture(scope="module")
def run(serve, checkpoint, tmp_path_factory):
    @cache
    def run(draft, tp, **env):
        folder = tmp_path_factory.mktemp("predictable")
        shutil.copytree(checkpoint(draft), folder, dirs_exist_ok=True)
        weights = make_predictable(load_file(checkpoint(draft) / "model.safetensors"))
        save_file(weights, folder / "model.safetensors")
        probe = ["--worker-extension-cls", "tests.support.draft_probe.DraftProbe"]
        env["DRAFT_LOGITS"] = str(folder / "logits")
        flags = [*speculative_flags(draft), *probe, "--no-async-scheduling"]
        with serve(folder, tp, "sm120", flags, env) as server:
            tokens = server.complete([*random_prompt(11, 640), 100], TOKENS).tokens
            families = text_string_to_metric_families(server.client.get("/metrics").text)
            samples, log = [s for family in families for s in family.samples], server.log()
        values = lambda name: [s.value for s in samples if s.name == f"vllm:spec_decode_{name}"]  # noqa: E731
        accepted = values("num_accepted_tokens_per_pos_total")
        return Run(
            tokens, torch.load(env["DRAFT_LOGITS"]), *values("num_drafts_total"), accepted, log
        )

    return run


@pytest.mark.parametrize(
    ("draft", "tp"),
    [
        (Draft.MTP, 3),
        (Draft.DSPARK, 7),
        pytest.param(Draft.MTP, 7, marks=pytest.mark.thorough),
        pytest.param(Draft.DSPARK, 3, marks=pytest.mark.thorough),
    ],
)
def test_draft_logits_and_acceptance_agree_with_stock_vllm(run, draft, tp):
    stock = run(draft, 1, **ONLY_THE_SIMULATOR)
    assert "DS4 " not in stock.log
    assert stock.tokens == list(range(101, 101 + TOKENS))
    assert stock.drafts / 2 < stock.accepted[0]
    assert stock.accepted[-1] < stock.drafts
    ours = run(draft, tp)
    assert "DS4 plan for the draft" in ours.log
    assert (ours.tokens, ours.drafts, ours.accepted) == (stock.tokens, stock.drafts, stock.accepted)
    errors = (torch.cat(ours.logits) - torch.cat(stock.logits)).square().mean(-1).sqrt()
    print("draft", tp, "rms", errors.max(), "accepted", ours.accepted, "of", ours.drafts)
    assert errors.max() < 0.04
