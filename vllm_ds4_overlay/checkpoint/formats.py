"""Tells the format of the routed experts from the headers, where a config has it wrong.

Conversion tools change the experts and leave the config as it was. vLLM builds from the config, so
it is corrected before anything reads it.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.checkpoint.headers import Header, read_header, weight_files
from vllm_ds4_overlay.models import find_model, read_model
from vllm_ds4_overlay.models.base import Config, Model, TensorNames
from vllm_ds4_overlay.sharding.storage import Format

_PARTS = ("weight", "scale", "weight_scale", "weight_scale_inv")
_FLOATS = ("BF16", "F16", "F32")


def stored_formats(
    headers: Iterable[Header], names: TensorNames
) -> tuple[Format | None, Format | None]:
    """Of the target's experts and of the draft's. None where the headers do not tell."""
    dtypes: dict[tuple[bool, bool], str] = {}
    for header in headers:
        for name in (name for name in header.tensors if names.first_expert in name):
            layer, _, part = name.partition(names.first_expert)
            if part in _PARTS and layer.count(".") == 1:  # not under the names of vLLM's modules
                kind = (name.startswith(names.draft_prefix), part == "weight")
                dtypes.setdefault(kind, header.tensors[name].dtype)
        if len(dtypes) == 4:
            break
    target, draft = (
        _format(dtypes.get((part, True)), dtypes.get((part, False))) for part in (False, True)
    )
    return target, draft


def _format(weight: str | None, scale: str | None) -> Format | None:
    if weight in ("I8", "U8") and scale:
        return Format.NVFP4 if scale == "F8_E4M3" else Format.MXFP4
    return Format.PLAIN if weight in _FLOATS else Format.FP8 if weight == "F8_E4M3" else None


def corrections_for(folder: Path, config: Config) -> dict[str, Any]:
    """The keys to replace so that the config describes the experts in `folder`.

    Files that cannot be read tell nothing, and `inspect` names them.
    """
    if (model := find_model(config)) is None:
        return {}
    paths, headers = [], []
    with suppress(Ds4Error, OSError):
        paths = weight_files(folder)
    # Releases keep a layer in each file, after the embedding and before the draft.
    ends = dict.fromkeys(paths[:2] + paths[-2:])
    for some in (ends, [path for path in paths if path not in ends]):
        for path in some:
            with suppress(Ds4Error, OSError):
                headers.append(read_header(path))
        target, draft = stored_formats(headers, model.TENSOR_NAMES)
        if target and (draft or target is not Format.NVFP4):
            break
    return model.corrections(target, draft)


def check_overrides(stored: Config, overrides: Config, folder: Path) -> None:
    """`stored` is the config that describes the experts as `folder` holds them."""
    quantization = {**stored["quantization_config"], **(overrides.get("quantization_config") or {})}
    asked = read_model({**stored, **overrides, "quantization_config": quantization})
    if asked.expert_format is not (held := read_model(stored).expert_format):
        raise BadInputError(
            f"--hf-overrides gives another format for the routed experts, but {folder} stores "
            f"them as {held}; drop that override"
        )


def describe_correction(stored: Model) -> str:
    draft = f", and the draft's as {stored.draft_expert_format}" * (stored.draft is not None)
    return (
        "config.json gives another format, but the routed experts are stored as "
        f"{stored.expert_format}{draft}; they are served as stored"
    )
