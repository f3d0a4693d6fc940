"""The Ampere path on the simulator, with chunked prefill and an indexer that really selects."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.lab.demo.oracle import TOLERANCE, Oracle
from vllm_ds4_overlay.lab.demo.run import speculative_flags
from vllm_ds4_overlay.lab.demo.server import random_prompt

pytestmark = pytest.mark.serve
KEPT, INDEXED_LAYERS = 8, (1, 3)
FIRST_CHOICE = 4 * KEPT + 3  # the first position that sees more keys than it may keep
FLAGS = ["--worker-extension-cls", "tests.support.selection_probe.SelectionProbe"]
FLAGS += ["--max-num-batched-tokens", "96"]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def follow_the_servers_choices(oracle, log):
    """Rounding flips a close choice now and then, so transformers is given the server's keys.

    Returns a list, which then fills with the share of each row that it would have chosen itself.
    """
    served, shares = {}, []
    for layer, positions, keys in map(json.loads, log.read_text().splitlines()):
        served |= {(layer, at): row for at, row in zip(positions, keys, strict=True)}

    def replace(indexer, _inputs, own):
        chosen = own.clone()
        for at in range(FIRST_CHOICE, own.shape[1]):
            chosen[0, at] = torch.tensor(served[indexer.layer_idx, at])
            shares.append(torch.isin(own[0, at], chosen[0, at]).float().mean().item())
        return chosen

    for name, module in oracle.model.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(replace)
    return shares


@pytest.mark.parametrize(
    ("tp", "stages", "draft", "chip"),
    [
        (3, 1, Draft.DSPARK, "sm86"),
        thorough(3, 1, Draft.MTP, "sm86"),
        thorough(5, 1, Draft.MTP, "sm86"),
        thorough(5, 1, Draft.DSPARK, "sm86"),
        thorough(8, 1, Draft.MTP, "sm86"),
        thorough(8, 1, Draft.DSPARK, "sm86"),
        thorough(4, 2, Draft.MTP, "sm86"),
        thorough(1, 1, None, "sm90"),
    ],
)
def test_answers_and_selected_keys_agree_with_transformers(
    serve, checkpoint, tmp_path, tp, stages, draft, chip
):
    folder, log = checkpoint(draft or Draft.MTP, index_topk=KEPT), tmp_path / "keys"
    flags = [*FLAGS, "--pipeline-parallel-size", str(stages)]
    flags += speculative_flags(draft) if draft else []
    env = {"SELECTED_KEYS": str(log)}
    env["DS4_AMPERE"] = "" if chip == "sm86" else "1"
    # The first never has a choice. The second fills the window, and a group of 128 tokens.
    prompts = [random_prompt(length, 640) for length in (13, 134)]
    with serve(folder, tp, chip, flags, env) as server:
        completions = list(ThreadPoolExecutor().map(lambda p: server.complete(p, 3), prompts))
        assert re.search(r"DS4 self-test: 2\d checks passed", server.log())
        assert (f"DS4 all-reduce on {tp} ranks: host" in server.log()) == (tp > 1)

    oracle = Oracle(folder)
    shares = follow_the_servers_choices(oracle, log)
    worst = max(error for completion in completions for error in oracle.errors(completion))
    print(f"worst error {worst:.4f}; {fmean(shares):.3f} of the keys are transformers' own choice")
    assert worst < TOLERANCE
    assert len(shares) == len(INDEXED_LAYERS) * (134 + 2 - FIRST_CHOICE)
    assert fmean(shares) > 0.85  # Chance would give 0.45.
    assert fmean(shares[-2:]) > 0.6  # These two rows were decoded.
