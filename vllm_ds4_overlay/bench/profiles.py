"""What a launch profile tells a client: where the server is, and how it was started."""

from collections.abc import Sequence
from typing import Any

from vllm_ds4_overlay.launch.command import Launch, build_launch
from vllm_ds4_overlay.launch.profile import load_profile


def load_launch(profile: str, overrides: Sequence[str], flags: Sequence[str] = ()) -> Launch:
    return build_launch(load_profile(profile, overrides), flags)


def flags_of(launch: Launch) -> dict[str, str]:
    """The head's flags with their values, so that two launches can be compared flag by flag."""
    flags: dict[str, str] = {}
    name = "command"
    for word in launch.nodes[0].argv:
        if word.startswith("--"):
            name, _, word = word.partition("=")
        flags[name] = f"{flags.get(name, '')} {word}".strip()
    return {name: value or "on" for name, value in flags.items()}


def describe(launch: Launch) -> dict[str, Any]:
    """For a result file. A launch keeps its secrets apart from both of these."""
    return {
        "name": launch.name,
        "nodes": len(launch.nodes),
        "flags": flags_of(launch),
        "env": dict(launch.nodes[0].env),
    }
