"""An OpenCode configuration that matches a launch."""

from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.command import Launch

_PROVIDER = "ds4"
_SAMPLING = {"temperature": 1.0, "top_p": 0.95}  # at temperature 0 the model loops in long sessions
_LONGEST_OUTPUT = 32_000  # OpenCode never asks for more
_AGENTS = ("build", "plan", "general", "explore", "compaction")


def configuration(
    launch: Launch, needs_key: bool, url: str, context: int | None, small_model: str | None
) -> dict[str, Any]:
    limit = launch.max_model_len
    if not (context := context or limit):
        raise BadInputError("the profile sets no MAX_MODEL_LEN: give the server's with --context")
    if limit and context > limit:
        raise BadInputError(f"--context is over the profile's MAX_MODEL_LEN of {limit:,}")
    if small_model and "/" not in small_model:
        raise BadInputError("write --small-model as PROVIDER/MODEL, as `opencode models` lists it")
    if any(mark in text for text in (launch.model, url) for mark in ("{env:", "{file:")):
        raise BadInputError("OpenCode would expand {env:...} or {file:...} in the model's name")
    # A cold prefill is silent for longer than OpenCode's own timeout.
    options: dict[str, Any] = {"baseURL": f"{url}/v1", "timeout": False}
    if needs_key:
        options["apiKey"] = "{env:VLLM_API_KEY}"
    model = {
        "name": launch.model,
        "reasoning": True,
        "tool_call": True,
        "temperature": True,  # or OpenCode sends none
        "interleaved": {"field": "reasoning_content"},  # keeps tool loops append-only
        "limit": {"context": context, "output": min(_LONGEST_OUTPUT, context // 4)},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "DeepSeek V4 on vLLM",
        "options": options,
        "models": {launch.model: model},
    }
    return {
        "$schema": "https://opencode.ai/config.json",
        "model": f"{_PROVIDER}/{launch.model}",
        # Left unset, OpenCode may send a conversation to another provider for its title.
        "small_model": small_model or f"{_PROVIDER}/{launch.model}",
        "provider": {_PROVIDER: provider},
        "agent": dict.fromkeys(_AGENTS, _sampling(launch)),
    }


def _sampling(launch: Launch) -> dict[str, Any]:
    """The profile's own sampling, or else ours."""
    flag = "--override-generation-config"
    try:
        given = dict(launch.nodes[0].options.get(flag, {}))
        return {name: float(given.get(name, default)) for name, default in _SAMPLING.items()}
    except (ValueError, TypeError) as error:
        raise BadInputError(f"the profile's {flag} is not a JSON object of numbers") from error
