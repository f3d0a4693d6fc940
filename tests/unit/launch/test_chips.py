"""What a chip cannot run is refused by `plan`, the dry run and `doctor` alike."""

import shlex

import pytest

from tests.support.launch.commands import call, launch, nvidia_smi
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.command import launch_of, read_deployment
from vllm_ds4_overlay.launch.profile import load_profile

CARD = 24576


@pytest.mark.parametrize("command", ["plan", "serve 8x-24gb --dry-run", "doctor 8x-24gb --quick"])
def test_unlike_chips_are_refused_by_name(tmp_path, command):
    done = call(*command.split(), PATH=nvidia_smi(tmp_path, [CARD] * 8, ["12.0", *["8.6"] * 7]))
    assert (done.status, done.out) == (2, "") and "are unlike chips" in done.err
    assert "GPU 0 (NVIDIA Card, compute 12.0)" in done.err
    assert "GPU 1,2,3,4,5,6,7 (NVIDIA Card, compute 8.6)" in done.err


def test_among_ampere_and_ada_the_oldest_chip_goes_first(tmp_path, monkeypatch):
    path = nvidia_smi(tmp_path, [49140, *[CARD] * 7], ["8.9", *["8.6"] * 7])
    monkeypatch.setenv("PATH", path)
    with pytest.raises(BadInputError, match="Put the oldest, GPU 1, first"):
        launch("8x-24gb")
    assert call("plan", "--write-profile", tmp_path / "mine.env", PATH=path).status == 0
    here = launch(tmp_path / "mine.env").deployment.here
    assert ",".join(here.gpus) == "1,2,3,4,5,6,7,0" and here.card_chip == (8, 6)
    assert max(here.card_memory) == here.card_memory[-1] > here.card_memory[0]


def test_a_gpu_that_the_launch_does_not_use_may_be_of_any_chip(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, [97887] * 4, ["8.6", *["12.0"] * 3]))
    assert launch("3x-rtxpro6000", "GPUS=1,2,3").nodes
    deployment = read_deployment(load_profile("3x-rtxpro6000"))
    assert launch_of(deployment, on_these_gpus=False).nodes
    with pytest.raises(BadInputError, match="unlike chips"):
        launch_of(deployment)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("8x-24gb BACKEND=b12x-a16", r"BACKEND .*CARD_CHIP .*b12x has no kernel .* compute 8\.6"),
        ("8x-24gb -- --linear-backend deep_gemm", r"deep_gemm does not run on compute 8\.6"),
        (
            "3x-h200-v41 TP=2 GPUS=0,1 -- --attention-backend FLASHMLA_MEGA_ATTN_DSV41",
            "does not run on compute 9",
        ),
        ("3x-a100 DRAFT_MOE_BACKEND=deep_gemm", "deep_gemm has no kernel .* for the draft"),
        ("7x-32gb LAYOUT= MOE_BACKEND=flashinfer_trtllm", r"no kernel .* compute 12\.0"),
        ("8x-24gb BACKEND=lucifer-default", "does not run on the Ampere path"),
        ("3x-rtxpro6000 -- -ac.backend FLASHMLA_SPARSE_DSV4", r"not run on compute 12\.0"),
        ("3x-h200-v41 -- --attention-backend FLASHINFER_MLA_SPARSE_DSV4", "--attention-backend"),
        ("3x-h200-v41 -- --kernel-config.linear_backend_per_quant.mxfp8 marlin", "backend marlin"),
        ("""8x-24gb -- -ac '{"indexer_kv_dtype":"fp8"}'""", "no indexer_kv_dtype fp8"),
        ("7x-32gb -- -ac.indexer_kv_dtype mxfp4", "no indexer_kv_dtype mxfp4"),
        ("7x-32gb DS4_AMPERE=1 -- -ac.indexer_kv_dtype fp8", "on the Ampere path"),
        ("7x-32gb BACKEND=lucifer-default -- --kv-cache-dtype bfloat16", "use fp8"),
        ("7x-32gb -- --linear-backend flashinfer_cutlass", r"not run on compute 12\.0"),
        ("7x-32gb VLLM_USE_DEEP_GEMM_E8M0=0", "needs VLLM_USE_DEEP_GEMM_E8M0=1"),
        ("4x-rtxpro6000-v41 CARD_CHIP=8.6", r"no DeepSeek V4\.1 attention kernel"),
    ],
)
def test_a_dry_run_refuses_what_the_profiles_chip_cannot_run(words, said):
    keys, _, flags = words.partition(" -- ")
    with pytest.raises(BadInputError, match=said):
        launch(*keys.split(), flags=shlex.split(flags))


def test_a_profiles_chip_decides_nothing_on_a_host_that_has_another(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, [97887] * 8))
    assert launch("8x-24gb", "BACKEND=b12x-a16").nodes


@pytest.mark.parametrize(
    ("profile", "warned"), [("3x-a100", False), ("3x-rtxpro6000", True), ("7x-32gb", False)]
)
def test_sizes_are_warned_of_only_where_our_all_reduce_would_not_run(profile, warned):
    keys = ("TP=4", "GPUS=0,1,2,3", "PCIE_ALLREDUCE=", "PCIE_ONESHOT_MAX_SIZE=1MB")
    warnings = launch(profile, *keys).warnings
    assert any("runs only with PCIE_ALLREDUCE=1" in one for one in warnings) == warned
