"""Tells the format of the routed experts from the headers, where a config has it wrong.

Conversion tools change the experts and leave `expert_dtype`, `moe_quant_algo` or `ignore` as they
were. vLLM builds from those keys, so they are corrected before anything reads them.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.checkpoint.headers import Header, read_header, weight_files
from vllm_ds4_overlay.errors import Ds4Error
from vllm_ds4_overlay.plan.geometry import DRAFT_PATTERN, Format, Geometry

_EXPERT_PART = re.compile(
    r"(layers|mtp)\.\d+\.ffn\.experts\.0\.w1\.(weight|scale|weight_scale(_inv)?)"
)
_FIRST_EXPERT = ".ffn.experts.0.w1."
_FLOATS = ("BF16", "F16", "F32")


def stored_formats(headers: Iterable[Header]) -> tuple[Format | None, Format | None]:
    """Of the target's experts and of the draft's. None where the headers do not tell."""
    dtypes: dict[tuple[str, bool], str] = {}
    for header in headers:
        for name in (name for name in header.tensors if _FIRST_EXPERT in name):
            if match := _EXPERT_PART.fullmatch(name):
                dtypes.setdefault((match[1], match[2] == "weight"), header.tensors[name].dtype)
        if len(dtypes) == 4:
            break
    target, draft = (
        _format(dtypes.get((part, True)), dtypes.get((part, False))) for part in ("layers", "mtp")
    )
    return target, draft


def _format(weight: str | None, scale: str | None) -> Format | None:
    if weight in ("I8", "U8") and scale:
        return Format.NVFP4 if scale == "F8_E4M3" else Format.MXFP4
    return Format.PLAIN if weight in _FLOATS else Format.FP8 if weight == "F8_E4M3" else None


def corrections(
    config: Mapping[str, Any], target: Format | None, draft: Format | None
) -> dict[str, Any]:
    """The keys to replace so that `config` describes these formats, as far as keys can."""
    try:
        stated = Geometry.from_config(config)
    except (Ds4Error, TypeError, AttributeError):
        return {}  # another quantization, or a broken config that its reader will name
    if target is None or Format.PLAIN in (target, stated.expert_format):
        return {}
    changes: dict[str, Any] = {}
    quantization = dict(config["quantization_config"])
    if target is not stated.expert_format:
        changes["expert_dtype"] = "fp8" if target is Format.FP8 else "fp4"
        quantization.pop("moe_quant_algo", None)
        quantization |= {"moe_quant_algo": "NVFP4"} if target is Format.NVFP4 else {}
    ignored = list(quantization.get("ignore") or ())
    kept = draft is Format.MXFP4
    if target is Format.NVFP4 and draft and kept != (DRAFT_PATTERN in ignored):
        others = [pattern for pattern in ignored if pattern != DRAFT_PATTERN]
        quantization["ignore"] = others + [DRAFT_PATTERN] * kept
    changes["quantization_config"] = quantization
    return {key: value for key, value in changes.items() if value != config.get(key)}


def corrections_for(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """The same, from a folder. Files that cannot be read tell nothing, and `inspect` names them."""
    paths, headers = [], []
    with suppress(Ds4Error, OSError):
        paths = weight_files(folder)
    # Releases keep a layer in each file, after the embedding and before the draft.
    ends = dict.fromkeys(paths[:2] + paths[-2:])
    for some in (ends, [path for path in paths if path not in ends]):
        for path in some:
            with suppress(Ds4Error, OSError):
                headers.append(read_header(path))
        target, draft = stored_formats(headers)
        if target and (draft or target is not Format.NVFP4):
            break
    return corrections(config, target, draft)


def describe_correction(stored: Geometry) -> str:
    draft = f", and the draft's as {stored.draft_expert_format}" * (stored.draft is not None)
    return (
        "config.json gives another format, but the routed experts are stored as "
        f"{stored.expert_format}{draft}; they are served as stored"
    )
