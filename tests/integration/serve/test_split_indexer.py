"""The indexer's prefill split over the ranks, with a checkpoint whose indexer really selects."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from vllm_ds4_overlay.lab.demo.oracle import Oracle
from vllm_ds4_overlay.lab.demo.server import random_prompt

pytestmark = pytest.mark.serve
PROBE = ["--worker-extension-cls", "tests.support.indexer_probe.IndexerProbe"]


@pytest.mark.parametrize(
    ("tp", "scorers", "chip", "switch"),
    [
        (6, 4, "sm120", ""),
        pytest.param(3, 3, "sm90", "", marks=pytest.mark.thorough),
        pytest.param(2, 2, "sm120", "1", marks=pytest.mark.thorough),
    ],
)
def test_each_rank_scores_its_share_and_the_same_keys_are_selected(
    serve, checkpoint, worst_error, tmp_path, tp, scorers, chip, switch
):
    folder, log = checkpoint(index_topk=8), tmp_path / "calls"
    env = {"INDEXER_CALLS": str(log), "DS4_SPLIT_INDEXER": switch}
    flags = [*PROBE, "--max-num-batched-tokens", "256"]
    if tp == 6:  # This is also the default run's check of the shipped profiles' backend.
        flags += ["--moe-backend", "b12x"]
        env["VLLM_B12X_MOE_FP4_FORCE_A16"] = "1"
    prompts = [random_prompt(length, 640) for length in (21, 70, 100)]
    with serve(folder, tp, chip, flags, env) as server:
        short, *long = ThreadPoolExecutor().map(lambda p: server.complete(p, 3), prompts)
        assert ("no attention on ranks 4, 5" in server.log()) == (tp == 6)
        assert ("because b12x A16" in server.log()) == (tp == 6)

    calls = [json.loads(line) for line in log.read_text().splitlines()]
    assert {call["rank"] for call in calls} == set(range(scorers))
    assert all(call["equal"] for call in calls)
    assert any(call["selects"] and call["chunks"] > call["requests"] for call in calls)
    for rank in range(scorers):
        own, whole = map(sum, zip(*(c["scored"] for c in calls if c["rank"] == rank), strict=True))
        print(f"rank {rank} scores {own / whole * scorers:.3f} / {scorers}")
        assert own <= 1.1 * whole / scorers

    assert worst_error(folder, short) < 0.07
    # Rounding flips a choice of key now and then, so only the mean is bounded here.
    errors = [error for completion in long for error in Oracle(folder).errors(completion)]
    assert fmean(errors) < 0.07
