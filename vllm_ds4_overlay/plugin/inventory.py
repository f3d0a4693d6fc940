"""The table of every scope and its hooks. It imports vLLM's model code, which takes seconds."""

from vllm_ds4_overlay.plugin import (
    any_size,
    builder,
    command_line,
    communicator,
    deadlines,
    install,
)
from vllm_ds4_overlay.plugin.adapters import ADAPTERS
from vllm_ds4_overlay.plugin.hooks import problems

SCOPES = {
    "In every vLLM process, on any release": install.ON_ANY_VLLM,
    "In every process of a supported vLLM": (*install.HOOKS, *install.WHERE_IMPORTED),
    "In workers of our models, at any size": (
        *(hook for adapter in ADAPTERS for hook in adapter.ANY_SIZE_HOOKS),
        *any_size.LOADING_HOOKS,
        *any_size.HOOKS,
        *deadlines.HOOKS,
    ),
    "While a planned model is constructed": (
        *builder.HOOKS,
        *dict.fromkeys(hook for adapter in ADAPTERS for hook in adapter.BUILD_HOOKS),
    ),
    "In workers that use our all-reduce": tuple(communicator.HOOKS),
    "When a launch keeps secrets out of its command": tuple(command_line.SECRET_HOOKS),
    "Under the supervisor": install.SUPERVISED,
}
ALL_HOOKS = [hook for hooks in SCOPES.values() for hook in hooks]


def all_problems() -> list[str]:
    """Empty if the installed vLLM is supported, and has the target of every hook."""
    return list(dict.fromkeys(install.misfits() + problems(ALL_HOOKS)))
