"""Every profile, backend, layout, draft, size and chip on the null GPU. With cold caches, hours."""

import itertools
import json

import pytest

from tests.support.launch.commands import run
from tests.support.rehearsal.commands import CARD_OF_PROFILE, planned, rehearse, smallest_decode
from vllm_ds4_overlay.base.bundled import bundled

pytestmark = pytest.mark.thorough

MTP, DSPARK = "3x-rtxpro6000", "3x-rtxpro6000-dspark"
ANY_HOST = "GPUS= CARD_MEMORY="
SMALL = "MAX_NUM_SEQS=2 GRAPH=12"


def started(profile, keys, *flags, **options):
    report = rehearse(profile, *keys.split(), *flags, **options)
    assert (report["error"], report["unknown_calls"]) == (None, [])
    return report


def written_and_rehearsed(folder, gpu, count):
    """The KV tokens that `plan` promises for the profile that it writes, and a rehearsal's."""
    profile = folder / "written.env"
    done = run("plan", "--gpu", gpu, "--gpus", count, "--write-profile", profile, "--json")
    report = started(profile, "", gpu=gpu, layers=None)
    return json.loads(done.stdout)["recommended"]["kv_tokens"], report["kv_tokens"]


def test_no_profile_is_left_out():
    names = {path.stem for path in bundled("profiles").glob("*.env")}
    assert names == {*CARD_OF_PROFILE, "simulator"}


@pytest.mark.parametrize(("profile", "gpu"), CARD_OF_PROFILE.items())
def test_each_profile_starts_whole_with_the_kv_cache_that_was_planned(profile, gpu):
    report = started(profile, "", gpu=gpu, layers=None)
    assert planned(profile, gpu=gpu).kv_tokens == pytest.approx(report["kv_tokens"], rel=0.02)


# Never fit estimate/workspaces.py to these. If one fails, mend the estimate and replace the row.
UNFITTED = [
    (MTP, "h100", "BACKEND= LAYOUT=padded MAX_NUM_SEQS=8 GRAPH=24", 4096, "256K"),
    (DSPARK, "h200", f"TP=6 BACKEND= GPU_MEM=0.6 {SMALL}", 2048, "384K"),
    (MTP, "rtxpro6000", "TP=5 BACKEND=b12x-a8 GPU_MEM=0.5 MAX_NUM_SEQS=4 GRAPH=12", 2048, "64K"),
    (DSPARK, "rtx5090", f"TP=7 GPU_MEM= {SMALL}", 1536, "128K"),
    (
        DSPARK,
        "rtxpro6000",
        "BACKEND=lucifer-default LAYOUT=padded GPU_MEM= MAX_NUM_SEQS=32 GRAPH=18",
        3072,
        "1M",
    ),
]


@pytest.mark.parametrize(("profile", "gpu", "keys", "batch", "context"), UNFITTED)
def test_the_plan_holds_for_settings_that_it_was_not_fitted_to(profile, gpu, keys, batch, context):
    keys = f"{ANY_HOST} {keys} MAX_BATCHED={batch} MAX_MODEL_LEN={context}"
    report = started(profile, keys, gpu=gpu, layers=None)
    estimate = planned(profile, *keys.split(), gpu=gpu)
    assert estimate.kv_tokens == pytest.approx(report["kv_tokens"], rel=0.02)


@pytest.mark.parametrize(
    ("gpu", "count"),
    [
        *(("rtxpro6000", 3), ("rtx5090", 6), ("spark", 3), ("h200", 2), ("h100", 3)),
        *(("a100", 4), ("a6000", 6), ("rtx4090", 8), ("rtx3090", 8)),
        *(("h100", 4), ("rtx5090", 8), ("rtxpro6000", 2)),
    ],
)
def test_the_profile_that_plan_writes_starts_with_the_cache_that_it_promised(tmp_path, gpu, count):
    """B200 is left out, as its rehearsal would have to download kernels."""
    promised, rehearsed = written_and_rehearsed(tmp_path, gpu, count)
    assert promised == pytest.approx(rehearsed, rel=0.02)


def test_four_a6000s_hold_a_little_more_than_was_promised(tmp_path):
    """They miss the 2% above: their cache is so small that 130 MiB of caution is 4% of it."""
    promised, rehearsed = written_and_rehearsed(tmp_path, "a6000", 4)
    assert 0.95 * rehearsed <= promised <= rehearsed


@pytest.mark.parametrize(
    "keys",
    [
        "GRAPH=12 MAX_MODEL_LEN=64K KV_OFFLOADING_SIZE=0.5",
        "GRAPH=auto MAX_MODEL_LEN=auto MODE=dspark-mtp0 ENABLE_EXPERT_PARALLEL=1 BACKEND=",
    ],
)
def test_the_values_of_other_launchers_start(keys):
    assert smallest_decode(started(DSPARK, f"MAX_NUM_SEQS=2 MAX_BATCHED=1024 {keys}"))["kernels"]


KERNELS = [
    *(("rtxpro6000", b) for b in ("b12x-a16", "b12x-a8", "lucifer-default", "lucifer-cutlass")),
    ("h100", ""),
]
# Each backend meets every size, and every pair of a layout and a draft. The pairs shift by one from
# backend to backend, so each size meets them all too.
PAIRS = list(itertools.product(("auto", "padded"), (MTP, DSPARK)))
MATRIX = [
    (gpu, backend, tp, *PAIRS[(row + column) % len(PAIRS)])
    for row, (gpu, backend) in enumerate(KERNELS)
    for column, tp in enumerate((3, 5, 6, 7))
]


@pytest.mark.parametrize(("gpu", "backend", "tp", "layout", "profile"), MATRIX)
def test_each_backend_starts_and_decodes_through_our_all_reduce(gpu, backend, tp, layout, profile):
    keys = f"{ANY_HOST} {SMALL} MAX_BATCHED=1024 TP={tp} BACKEND={backend} LAYOUT={layout}"
    step = smallest_decode(started(profile, keys, gpu=gpu))
    assert step["our_all_reduces"] > 0 == step["nccl_all_reduces"]


def test_every_variant_that_vllm_prepares_compiles():
    started(DSPARK, f"{SMALL} MAX_BATCHED=256", "--all-kernels")
