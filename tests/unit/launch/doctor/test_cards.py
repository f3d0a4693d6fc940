import json

import pytest

from tests.support.checkpoint.commands import run
from tests.support.launch.commands import nvidia_smi
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.hardware.gpus import Gpu
from vllm_ds4_overlay.launch.command import read_deployment
from vllm_ds4_overlay.launch.doctor.cards import check_suitability
from vllm_ds4_overlay.launch.profile import load_profile


@pytest.mark.parametrize(
    ("chips", "fix"),
    [
        (["12.0", "9.0"], "List only GPUs of one chip"),
        (["8.9", "8.6"], "Put the oldest, GPU 1, first"),
        (["8.6", "8.9"], None),
    ],
)
def test_without_a_profile_unlike_chips_are_a_warning(tmp_path, chips, fix):
    done = run("doctor", "--quick", "--json", PATH=nvidia_smi(tmp_path, [49140] * 2, chips))
    ok, *more = (one for one in json.loads(done.stdout)["findings"] if one["check"] == "gpus")
    assert [one["status"] for one in (ok, *more)] == ["ok", *["warn"] * bool(fix)]
    assert all("unlike chips" in one["text"] and fix in one["fix"] for one in more)


@pytest.mark.parametrize(
    ("keys", "flags", "chip", "said"),
    [
        ([], "", "9.0", "the MoE backend b12x has no kernel"),
        (["BACKEND="], "--moe-backend deep_gemm", "9.0", "deep_gemm has no kernel"),
        (["BACKEND=lucifer-default"], "", "9.0", "--attention-backend FLASHINFER"),
        (["BACKEND="], "--linear-backend flashinfer_cutlass", "12.0", "--linear-backend"),
        (["MODEL=/absent"], "", "9.0", "the MoE backend b12x has no kernel"),
        (["MODEL=/absent", "BACKEND=lucifer-default"], "", "9.0", "--attention-backend"),
    ],
)
def test_what_the_start_would_refuse_on_these_chips_fails(keys, flags, chip, said):
    deployment = read_deployment(
        load_profile("3x-rtxpro6000", ["CARD_CHIP=", *keys]), flags.split()
    )
    gpus = [Gpu(str(n), "", "Card", "", chip, "580", 96 * GIB, 0) for n in range(3)]
    found, *_ = check_suitability(deployment, gpus)
    assert found.status == "fail" and found.text.startswith("GPU 0, 1, 2: ") and said in found.text
    assert found.check == "backend"
