"""`supervise` refuses on every node what `serve` refuses there."""

import json

import pytest
from pydantic import TypeAdapter

from tests.support.launch.commands import nvcc, nvidia_smi
from vllm_ds4_overlay.cli import node_checks
from vllm_ds4_overlay.launch.command import launch_of, read_deployment
from vllm_ds4_overlay.launch.profile import bundled_profiles, load_profile


@pytest.mark.parametrize("name", bundled_profiles())
def test_each_node_checks_the_launch_that_it_will_run(name):
    keys = ["MODEL=m"] * (name == "simulator")
    keys += ["HOST=0.0.0.0", "API_KEY=canary", "EXTRA_ARGS=--seed 1 --max-num-seqs 2"]
    deployment = read_deployment(load_profile(name, keys), ["--seed", "2", "--no-async-scheduling"])
    for n, node in enumerate(launch_of(deployment).nodes):
        text = node_checks.checks_of_node(deployment, n).request
        request = TypeAdapter(node_checks._Request).validate_python(json.loads(text))
        there = node_checks._launch(request)
        assert (there.deployment.here.node_rank, there.here) == (n, node)
        assert ("canary" in text) is (n == 0)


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
