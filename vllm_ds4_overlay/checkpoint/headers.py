"""The weight files of a checkpoint folder, and the tensors that their headers list."""

import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from vllm_ds4_overlay.checkpoint.source import LFS_ADVICE, is_lfs_pointer, read_json
from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.units import MIB

INDEX = "model.safetensors.index.json"
_MAX_INDEX_BYTES = 128 * MIB
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")
_CUT_SHORT = ("not fully covered", "header too small", "invalid header length")


def weight_files(folder: Path) -> list[Path]:
    """Those that vLLM will read, whether or not they are there."""
    if (folder / INDEX).is_symlink() or (folder / INDEX).exists():
        placed = read_json(folder / INDEX, _MAX_INDEX_BYTES).get("weight_map")
        if not isinstance(placed, dict) or any(type(name) is not str for name in placed.values()):
            raise BadInputError(f"{folder / INDEX} has no valid weight_map; download it again")
        names = set(placed.values())
        if any(name.startswith("/") or ".." in name.split("/") or "\0" in name for name in names):
            raise BadInputError(f"{folder / INDEX} names a file outside its folder")
    else:
        names = {path.name for path in folder.glob("*.safetensors")}
        matches = filter(None, map(_NUMBERED.fullmatch, list(names)))
        for start, digits, end, count in {(m[1], len(m[2]), m[3], int(m[4])) for m in matches}:
            first = 0 if f"{start}{0:0{digits}}{end}" in names else 1
            names |= {f"{start}{n:0{digits}}{end}" for n in range(first, first + count)}
    return [folder / name for name in sorted(names)]


def read_header(path: Path) -> Iterator[tuple[str, str, list[int]]]:
    """Name, dtype and shape. A file that is not whole raises, with words that follow its name."""
    if not path.is_file():
        raise Ds4Error("is missing; resume the download")
    if is_lfs_pointer(path):
        raise Ds4Error(LFS_ADVICE)
    try:
        file = safe_open(path, framework="numpy")
    except SafetensorError as error:
        if any(sign in str(error) for sign in _CUT_SHORT):
            raise Ds4Error(
                "is truncated, or otherwise not as long as its header says; download it again"
            ) from None
        raise Ds4Error(f"has a malformed header ({error!s:.120}); download it again") from None
    with file:
        for name in file.keys():  # noqa: SIM118  it is not a dict
            stored = file.get_slice(name)
            yield name, stored.get_dtype(), stored.get_shape()
