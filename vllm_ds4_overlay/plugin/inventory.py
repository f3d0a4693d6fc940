"""Lists every hook and dependency. A launch only checks the part that it uses."""

from vllm_ds4_overlay.plugin import dependencies, heartbeat, install, registry, secret_flags
from vllm_ds4_overlay.plugin.adapters import ADAPTERS
from vllm_ds4_overlay.plugin.hooks import Dependency, Hook, problems


def hooks_by_scope() -> dict[str, tuple[Hook, ...]]:
    """This imports vLLM's model code, which takes seconds."""
    from vllm_ds4_overlay.plugin import any_size, building, communicator, deadlines

    adapters = ADAPTERS
    return {
        "In every vLLM process": install.HOOKS,
        "In workers of our models, at any size": (
            *(hook for adapter in adapters for hook in adapter.ANY_SIZE_HOOKS),
            *any_size.HOOKS,
            *deadlines.HOOKS,
        ),
        "While a planned model is constructed": (
            *building.HOOKS,
            *dict.fromkeys(hook for adapter in adapters for hook in adapter.BUILD_HOOKS),
        ),
        "In workers that use our all-reduce": communicator.HOOKS,
        "When a launch keeps secrets out of its command": secret_flags.HOOKS,
        "Under the supervisor": heartbeat.HOOKS,
    }


def all_dependencies() -> list[Dependency]:
    """Without the targets of hooks."""
    found = list(dependencies.ALL)
    for adapter in ADAPTERS:
        found += [*adapter.PARSER_DEPENDENCIES, *adapter.BUILD_DEPENDENCIES]
        found += adapter.ANY_SIZE_DEPENDENCIES
    return found


def all_problems() -> list[str]:
    """Empty if the installed vLLM has all that we use."""
    if found := problems(all_dependencies()):
        return found  # the modules that hold the hooks might not import
    hooks = [hook for scope in hooks_by_scope().values() for hook in scope]
    return registry.problems() + problems(hooks)
