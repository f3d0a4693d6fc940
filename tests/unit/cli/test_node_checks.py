"""A node checks the launch that the head has read."""

import json

import pytest
from pydantic import TypeAdapter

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
