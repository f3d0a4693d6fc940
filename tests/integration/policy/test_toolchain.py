"""What vLLM needs of a host, held against vLLM's own functions and a real compiler."""

import itertools
import shutil
import subprocess
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.launch.commands import environment, launch, nvcc, nvidia_smi, program
from tests.support.launch.worker import start_worker
from tests.support.zygote import RankError
from vllm_ds4_overlay.hardware.backends import LINEAR_WITHOUT_WO_A
from vllm_ds4_overlay.launch.checks import command_problems
from vllm_ds4_overlay.policy import toolchain
from vllm_ds4_overlay.policy.fatbin import ptx_needed


@pytest.fixture
def host(tmp_path, monkeypatch):
    """host(profile, ...) lists the problems of that launch on a host with three such GPUs."""

    def host(*keys, flags=(), capability="12.0", driver="580.95.05", release="13.0", **env):
        nvcc(tmp_path, release)
        path = nvidia_smi(tmp_path, [97887] * 3, capability, driver=driver)
        monkeypatch.setenv("PATH", path)
        (node,) = launch("3x-rtxpro6000", *keys, flags=flags).nodes
        return command_problems(environment(PATH=path) | node.env | env, node.argv)

    return host


def test_deep_gemm_is_found_usable_exactly_where_vllm_finds_it_so(zygote, tmp_path):
    for name, release in (("old", "12.8"), ("edge", "12.9"), ("new", "13.0"), ("none", None)):
        (tmp_path / name).mkdir()
        nvcc(tmp_path / name, release) if release else None
    places = {
        "PATH": [f"{tmp_path}/{name}/bin" for name in ("old", "edge", "none")],
        "CUDA_HOME": [None, "", *(f"{tmp_path}/{name}" for name in ("old", "new", "none", "gone"))],
        "CUDA_PATH": [None, f"{tmp_path}/old"],
        "DG_JIT_NVCC_COMPILER": [None, "", "nvcc", f"{tmp_path}/new/bin/nvcc"],
        "DJ_JIT_NVCC_COMPILER": [None, f"{tmp_path}/old/bin/nvcc"],
    }
    chosen = (zip(places, values, strict=True) for values in itertools.product(*places.values()))
    envs = [{name: value for name, value in pairs if value is not None} for pairs in chosen]
    envs += [{"PATH": places["PATH"][1], "VLLM_USE_DEEP_GEMM": value} for value in "012"]

    def vllms_answers():
        import importlib
        import os
        from unittest import mock

        from vllm.utils import deep_gemm

        importlib.reload(deep_gemm)  # without the simulator's stand-ins
        deep_gemm.current_platform = mock.Mock(support_deep_gemm=lambda: True)
        answers = []
        for env in envs:
            with mock.patch.dict(os.environ, env, clear=True):
                usable = deep_gemm.is_deep_gemm_supported.__wrapped__()
                answers.append((deep_gemm._deep_gemm_nvcc_path(), usable))
        return answers

    answers = zygote.run(vllms_answers)
    assert {usable for _, usable in answers} == {True, False}
    for env, answer in zip(envs, answers, strict=True):
        found = list(toolchain.host_problems(env, [(9, 0)], [None], True, lambda: None))
        assert (toolchain.find_nvcc(env), not found) == answer, env


def test_the_refused_linear_backends_are_those_that_skip_deep_gemms_layout(zygote):
    def skipping():
        from vllm.model_executor.kernels import linear
        from vllm.platforms import PlatformEnum

        block = set(linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA])
        deep_gemm = {kernel for kernel in block if "DeepGemm" in kernel.__name__}
        backends = linear._LINEAR_BACKEND_KERNEL_MAP.items()
        return {name for name, kernels in backends if kernels & (block - deep_gemm)}

    assert zygote.run(skipping) == set(LINEAR_WITHOUT_WO_A)


def test_a_sound_host_has_no_problem(host):
    assert host() == []
    assert host("BACKEND=", capability="9.0", VLLM_USE_DEEP_GEMM_E8M0="0") == []
    assert host(release="11.8", DS4_SIM="sm120") == []


@pytest.mark.parametrize(
    ("differences", "said"),
    [
        ({"release": "12.8"}, "vLLM finds 12.8"),
        ({"release": "unknown"}, "gives no release"),
        ({"CUDA_HOME": "/absent"}, "finds none with CUDA_HOME=/absent"),
        ({"VLLM_USE_DEEP_GEMM": "0"}, "VLLM_USE_DEEP_GEMM=1"),
        ({"VLLM_USE_DEEP_GEMM_E8M0": "0"}, "VLLM_USE_DEEP_GEMM_E8M0=1"),
        ({"VLLM_DISABLED_KERNELS": "A,DeepGemmFp8BlockLinearKernel"}, "remove it from the list"),
    ],
)
def test_each_problem_is_one_line_with_its_cause(host, differences, said):
    (problem,) = host(**differences)
    assert said in problem and "\n" not in problem


def test_ninja_is_needed_where_flashinfer_builds_the_attention(host, tmp_path):
    assert "ninja" in host(PATH=f"{tmp_path}/bin")[0]
    assert host("BACKEND=", capability="9.0", PATH=f"{tmp_path}/bin") == []


def test_other_commands_and_models_are_left_alone(host, tmp_path):
    assert host(release="11.8")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for argv in (["vllm", "serve", str(tmp_path)], ["sleep", "9"], ["vllm", "serve"], []):
        assert command_problems(environment(), argv) == []
    assert command_problems(environment(), ["/bin/vllm", "serve", "flash", "-tp", "3"])


@pytest.mark.parametrize("capability", ["9.0", "10.0", "12.0"])
def test_marlin_needs_a_driver_that_compiles_the_wheels_ptx(host, tmp_path, capability):
    (problem,) = host("BACKEND=", "MOE_BACKEND=marlin", capability=capability)
    assert "PTX from CUDA 13.2" in problem and "CUDA 13.0" in problem and "595" in problem
    assert host("BACKEND=", "DRAFT_MOE_BACKEND=marlin", capability=capability) == [problem]
    assert host("BACKEND=", "MOE_BACKEND=marlin", capability=capability, driver="595.45") == []
    assert host("BACKEND=", capability=capability) == []


def test_compatibility_libraries_count_as_a_newer_driver(host, tmp_path):
    nvidia_smi(tmp_path, [97887] * 3, "9.0")
    rows = (tmp_path / "bin/nvidia-smi").read_text()
    (other := tmp_path / "compat").mkdir()
    program(other, "nvidia-smi", f'[ "$1" = --version ] && echo "CUDA Version : 13.2"\n{rows}')
    path = f"{other}/bin:{tmp_path}/bin:{environment()['PATH']}"
    assert host("BACKEND=", "MOE_BACKEND=marlin", capability="9.0", PATH=path) == []


def test_the_installed_wheel_has_marlin_as_machine_code_only_for_compute_8():
    (library,) = Path(find_spec("vllm").origin).parent.glob("_moe_C*.so")
    chips = [(8, 0), (8, 9), (9, 0), (10, 0), (12, 1)]
    assert [ptx_needed(library, chip) for chip in chips] == [None, None, (9, 2), (9, 2), (9, 2)]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_fat_binary_is_read_as_nvcc_wrote_it(tmp_path):
    (source := tmp_path / "k.cu").write_text("__global__ void k() {}")
    targets = ["arch=compute_80,code=[sm_80,compute_80]", "arch=compute_90,code=sm_90"]
    build = ["nvcc", *(f"-gencode={target}" for target in targets), "-c", "--keep", source]
    subprocess.run(build, cwd=tmp_path, check=True)
    written = (tmp_path / "k.compute_80.ptx").read_text().split(".version ")[1].split()[0]
    found = [ptx_needed(tmp_path / "k.o", chip) for chip in [(8, 6), (9, 0), (12, 0)]]
    assert found == [None, None, tuple(map(int, written.split(".")))]


def test_a_plain_vllm_serve_stops_in_its_worker_before_the_ranks_meet(zygote, checkpoint, tmp_path):
    start = partial(start_worker, checkpoint(), [(9, 0)] * 2, 1)
    assert zygote.run(start, {"PATH": nvcc(tmp_path, "12.9")})
    with pytest.raises(RankError, match=r"nvcc 12\.9 or later, and vLLM finds 12\.4"):
        zygote.run(start, {"PATH": nvcc(tmp_path, "12.4")})
