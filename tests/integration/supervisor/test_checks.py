"""`supervise` refuses on every node what `serve` refuses there."""

import pytest

from tests.support.launch.commands import nvcc, nvidia_smi


@pytest.mark.parametrize("as_profile", [True, False])
def test_an_old_nvcc_is_refused_before_anything_starts(service, as_profile):
    nvcc(service.folder, "12.4")
    service.env["PATH"] = nvidia_smi(service.folder, [97887] * 3, "12.0")
    service.env |= {"CUDA_HOME": str(service.folder), "HF_HUB_OFFLINE": "1"}
    service.use_stand_in_as_vllm()
    profile = ["3x-rtxpro6000", f"PORT={service.port}"]
    command = ["--url", service.url, "--", "vllm", "serve", "flash", "-tp", "3", "--host=::1"]
    assert service.start(*profile if as_profile else command).exit_status() == 2
    assert "vLLM finds 12.4" in service.output().splitlines()[-1]
    assert not (service.folder / "events").exists()
