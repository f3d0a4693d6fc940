"""What a chip cannot run is refused by `plan`, the dry run, `doctor` and the start alike."""

import shlex
from functools import partial
from unittest import mock

import pytest

from tests.support.builds import engine_config
from tests.support.launch.commands import launch, nvcc, nvidia_smi, run
from tests.support.launch.worker import start_worker
from tests.support.zygote import RankError
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import check_runs_on
from vllm_ds4_overlay.hardware.cards import CARDS
from vllm_ds4_overlay.launch.command import launch_of, read_deployment
from vllm_ds4_overlay.launch.profile import load_profile

CARD = 24576


@pytest.mark.parametrize("command", ["plan", "serve 8x-24gb --dry-run", "doctor 8x-24gb --quick"])
def test_unlike_chips_are_refused_by_name(tmp_path, command):
    done = run(*command.split(), PATH=nvidia_smi(tmp_path, [CARD] * 8, ["12.0", *["8.6"] * 7]))
    assert (done.returncode, done.stdout) == (2, "") and "are unlike chips" in done.stderr
    assert "GPU 0 (NVIDIA Card, compute 12.0)" in done.stderr
    assert "GPU 1,2,3,4,5,6,7 (NVIDIA Card, compute 8.6)" in done.stderr


def test_among_ampere_and_ada_the_oldest_chip_goes_first(tmp_path, monkeypatch):
    path = nvidia_smi(tmp_path, [49140, *[CARD] * 7], ["8.9", *["8.6"] * 7])
    monkeypatch.setenv("PATH", path)
    with pytest.raises(BadInputError, match="Put the oldest, GPU 1, first"):
        launch("8x-24gb")
    assert run("plan", "--write-profile", tmp_path / "mine.env", PATH=path).returncode == 0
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
    ("chips", "more", "said"),
    [
        ([(8, 6), (8, 9)], {}, None),
        ([(8, 9), (8, 6)], {}, "Put the oldest, GPU 1, first"),
        ([(12, 0), (8, 6)], {}, r"GPU 0 \(Card, compute 12.0\) and GPU 1 .* unlike chips"),
        ([(8, 6), (12, 0), (8, 6)], {"device_ids": [0, 2]}, None),
        ([(8, 9), (8, 6)], {"by_nvml": [(8, 6), (8, 9)]}, "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ],
)
def test_a_worker_meets_no_other_on_a_chip_that_is_unlike_the_first(
    zygote, checkpoint, tmp_path, chips, more, said
):
    start = partial(start_worker, checkpoint(), chips, 1, **more)
    if said is None:
        assert zygote.run(start, {"PATH": nvcc(tmp_path, "13.0")})
    else:
        with pytest.raises(RankError, match=said):
            zygote.run(start)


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


def test_the_start_refuses_the_indexers_cache_before_any_weight_loads(zygote, checkpoint):
    def configure(folder):
        from vllm.config import AttentionConfig

        engine_config(folder, 2, attention_config=AttentionConfig(indexer_kv_dtype="mxfp4"))

    with pytest.raises(RankError, match=r"no indexer_kv_dtype mxfp4 on compute 12\.0"):
        zygote.run(partial(configure, checkpoint()))


def test_the_chips_of_each_moe_backend_are_those_that_vllms_kernels_accept(zygote):
    chips = sorted({card.capability for card in CARDS.values()})
    backends = ("deep_gemm", "flashinfer_trtllm", "flashinfer_cutlass", "triton", "marlin")
    pairs = [(chip, backend) for chip in chips for backend in backends]

    def vllms_answer(chip, backend):
        import sys

        from vllm.model_executor.layers.fused_moe.oracle import mxfp4
        from vllm.platforms import current_platform
        from vllm.platforms.interface import DeviceCapability

        variants = mxfp4.map_mxfp4_backend(backend)
        kernels = [kernel for one in variants for kernel in mxfp4.backend_to_kernel_cls(one)]
        module = vars(sys.modules[kernels[0].__module__])
        installed = {
            name: lambda: True
            for name in module
            if name.startswith("has_") or name == "is_deep_gemm_supported"
        }
        host = {
            "is_cuda": lambda _: True,
            "get_device_capability": classmethod(lambda *_, **__: DeviceCapability(*chip)),
        }
        with (
            mock.patch.dict(module, installed),
            mock.patch.multiple(type(current_platform), **host),
        ):
            return any(kernel._supports_current_device() for kernel in kernels)

    def our_answer(chip, backend):
        try:
            check_runs_on(chip, backend, mxfp4=True)
        except BadInputError:
            return False
        return True

    theirs = zygote.run(lambda: {pair: vllms_answer(*pair) for pair in pairs})
    assert {pair: our_answer(*pair) for pair in pairs} == theirs


@pytest.mark.parametrize(
    ("profile", "warned"), [("3x-a100", False), ("3x-rtxpro6000", True), ("7x-32gb", False)]
)
def test_sizes_are_warned_of_only_where_our_all_reduce_would_not_run(profile, warned):
    keys = ("TP=4", "GPUS=0,1,2,3", "PCIE_ALLREDUCE=", "PCIE_ONESHOT_MAX_SIZE=1MB")
    warnings = launch(profile, *keys).warnings
    assert any("runs only with PCIE_ALLREDUCE=1" in one for one in warnings) == warned
