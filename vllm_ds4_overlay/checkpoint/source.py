"""Finds a model's `config.json`: in a folder, built in, in the hub's cache or on the hub."""

import difflib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.checkpoint.formats import corrections_for
from vllm_ds4_overlay.checkpoint.headers import read_json
from vllm_ds4_overlay.models import RELEASES, find_release

CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def offline_config(
    model: str, revision: str | None = None, cache: str | None = None
) -> dict[str, Any] | None:
    """None if it is not on this host. Weights that lie beside it decide the experts' format."""
    if not _exists(model) and (release := find_release(model)):
        return RELEASES[release]
    path = _local_config(model, revision, cache)
    if path is None:
        return None
    config = read_json(path)
    return config | corrections_for(path.parent, config) if path.name == CONFIG else config


def find_config(model: str) -> dict[str, Any]:
    """Asks the hub, for that one file, only if it is not on this host."""
    if (config := offline_config(model)) is not None:
        return config
    _refuse_forbidden(model)
    if not _HUB_ID.fullmatch(model):
        names = [release.partition("/")[2] for release in RELEASES]
        close = difflib.get_close_matches(model[:100], names, n=1)
        raise BadInputError(
            f"{model[:200]!r} is not a folder, a hub id or a built-in name. "
            + (f"Did you mean {close[0]}?" if close else f"Built in: {', '.join(names)}")
        )
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import httpx

    try:
        path = hf_hub_download(model, CONFIG)
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise BadInputError(f"{model} is not a folder here, and {_hub_fault(error)}") from None
    return read_json(Path(path))


def _hub_fault(error: BaseException) -> str:
    from huggingface_hub import errors

    instead = f"give a folder that holds its {CONFIG}"
    unreached = isinstance(error, errors.LocalEntryNotFoundError)
    response = getattr(error.__cause__ if unreached else error, "response", None)
    status = getattr(response, "status_code", 0)
    if status in (408, 429) or status >= 500:
        return f"the hub is busy or down (HTTP {status}). Try again later, or {instead}"
    if status >= 400 or isinstance(error, errors.HFValidationError):
        return (
            f"the hub gives no {CONFIG} for it. "
            "Check the name; a private or gated model needs HF_TOKEN"
        )
    if unreached:
        return f"the hub cannot be reached. Try again later, or {instead}"
    cause = " ".join(str(error).split())
    return f"the download of its {CONFIG} failed ({cause:.120}). Try again, or {instead}"


def find_folder(model: str, revision: str | None = None, cache: str | None = None) -> Path:
    """Where a downloaded checkpoint lies."""
    name = model if _exists(model) else find_release(model) or model
    if path := _local_config(name, revision, cache):
        return path.parent
    _refuse_forbidden(model)
    if _HUB_ID.fullmatch(name):
        from huggingface_hub.constants import HF_HUB_CACHE

        _refuse_forbidden(f"{cache or HF_HUB_CACHE}/models--{name.replace('/', '--')}/snapshots")
    raise BadInputError(
        f"{model[:200]!r} is not a folder, nor a model in the hub's cache; download it first"
    )


def _refuse_forbidden(path: str) -> None:
    """Raises where a path only seems to be missing, since a folder above it is closed."""
    with suppress(OSError):
        try:
            Path(path).stat()
        except PermissionError as error:
            # In a closed working folder, every hub id would seem forbidden.
            if not _HUB_ID.fullmatch(path) or os.access(os.curdir, os.X_OK):
                raise BadInputError(f"cannot read {path[:200]}: {error.strerror}") from error


def _exists(model: str) -> bool:
    return os.path.exists(model)  # noqa: PTH110  Path's own raises on a name that is too long


def _local_config(model: str, revision: str | None, cache: str | None) -> Path | None:
    if _exists(model):
        return Path(model, CONFIG) if Path(model).is_dir() else Path(model)
    if not _HUB_ID.fullmatch(model):
        return None
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, CONFIG, cache_dir=cache, revision=revision)
    except errors.HFValidationError:
        return None
    return Path(cached) if isinstance(cached, str) else None
