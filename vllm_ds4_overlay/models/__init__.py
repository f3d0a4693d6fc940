"""The architectures that have a shard plan. Each is a folder here, and a line in this file."""

from contextlib import suppress
from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models.base import Architecture, Config, Model
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4
from vllm_ds4_overlay.models.deepseek_v41.model import DeepseekV41

# Oldest first. A config may have all the keys of an older one, so the newest that matches wins.
ARCHITECTURES: tuple[Architecture, ...] = (DeepseekV4, DeepseekV41)
DEFAULT_ARCHITECTURE = ARCHITECTURES[0]  # assumed where no config is at hand
RELEASES: dict[str, dict[str, Any]] = {
    name: config for one in ARCHITECTURES for name, config in one.RELEASES.items()
}


def find_architecture(config: Config) -> Architecture | None:
    return next((one for one in reversed(ARCHITECTURES) if one.matches(config)), None)


def read_model(config: Config) -> Model:
    """Raises `BadInputError`, with the reason, for any config that has no shard plan."""
    return (find_architecture(config) or DEFAULT_ARCHITECTURE).from_config(config)


def find_model(config: Config) -> Model | None:
    """None for a config that has no shard plan, which vLLM may serve at a size that divides."""
    with suppress(BadInputError):
        return read_model(config)
    return None


def named_architecture(key: str) -> Architecture:
    keys = {one.KEY: one for one in ARCHITECTURES}
    if found := keys.get(key.lower()):
        return found
    raise BadInputError(f"{key[:60]!r} is not an architecture; use {' or '.join(keys)}")


def default_checkpoint(draft: Draft) -> str:
    """What a profile without MODEL serves: the first release that holds this draft."""
    holds = DEFAULT_ARCHITECTURE.draft_in
    return next(name for name, config in RELEASES.items() if holds(config) is draft)


def find_release(name: str) -> str | None:
    """The hub id that is meant by itself, by DeepSeek-V4-Flash-0731 or by flash-0731."""
    starts = ("", "deepseek-ai/", "deepseek-ai/deepseek-", "deepseek-ai/deepseek-v4-")
    meant = {start + name.lower() for start in starts}
    return next((release for release in RELEASES if release.lower() in meant), None)
