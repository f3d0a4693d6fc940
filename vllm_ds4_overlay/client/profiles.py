"""What a launch profile tells a client: where the server is, and how it was started."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_ds4_overlay.base.secrets import redact_object
from vllm_ds4_overlay.base.values import is_loopback
from vllm_ds4_overlay.launch.command import Launch, launch_of, read_deployment
from vllm_ds4_overlay.launch.flags import value_words
from vllm_ds4_overlay.launch.profile import load_profile


def load_launch(
    profile: str, overrides: Sequence[str], flags: Sequence[str] = ()
) -> tuple[Launch, bool]:
    """The launch, and whether it asks for a key, which only the server's own shell may know."""
    deployment = read_deployment(load_profile(profile, overrides), flags)
    head, *workers = deployment.cluster.settings
    # A client starts nothing, so the refusal of a public launch without a key is not for it.
    waived = (head.model_copy(update={"allow_no_key": True}), *workers)
    launch = launch_of(
        replace(deployment, cluster=replace(deployment.cluster, settings=waived)),
        on_these_gpus=False,
    )
    return launch, bool(launch.api_key) or not (is_loopback(head.host) or head.allow_no_key)


def describe(launch: Launch) -> dict[str, Any]:
    """How the head is started, so that two results can be compared flag by flag."""
    head, flags = launch.nodes[0], {"command": f"vllm serve {launch.deployment.checkpoint(0)}"}
    for name, value in head.options.items():
        if isinstance(value, bool):
            flags[name if value else f"--no-{name[2:]}"] = "on"
        elif value is not None:
            flags[name] = " ".join(value_words(value))
    described = {"name": launch.name, "nodes": len(launch.nodes), "flags": flags, "env": head.env}
    return redact_object(described, launch.secrets)
