"""Reads the files of a checkpoint folder: its JSON, and the tensors that the headers list.

The headers are read here and not by safetensors, which maps the whole file and hides the offsets.
"""

import codecs
import json
import math
import os
import re
import stat
from pathlib import Path
from typing import Any

import msgspec

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.files import read_small
from vllm_ds4_overlay.base.units import MIB

INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file itself; run `git lfs pull`"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MAX_CONFIG_BYTES = 4 * MIB
_MAX_INDEX_BYTES = 128 * MIB
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH_BYTES = 8
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")
_DTYPE = re.compile(r"BOOL|(?:BF|[FIUC])(\d{1,2})(?:_\w+)?")
_TRUNCATED = "is truncated, or otherwise not as long as its header says; download it again"


class StoredTensor(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # from the end of the header


class Header(msgspec.Struct, frozen=True):
    data_start: int
    file_bytes: int
    tensors: dict[str, StoredTensor]  # in the file's order


_ENTRIES = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TENSOR = msgspec.json.Decoder(StoredTensor)


def read_json(path: Path, max_bytes: int = _MAX_CONFIG_BYTES) -> dict[str, Any]:
    """Takes only plain UTF-8, as transformers and vLLM do."""
    data = read_small(path, max_bytes)
    if data.startswith(_LFS_POINTER):
        raise BadInputError(f"{path} {_LFS_ADVICE}")
    if data.startswith(_BYTE_ORDER_MARKS):
        raise BadInputError(
            f"{path} starts with a byte-order mark, which vLLM cannot read; "
            "save it as UTF-8 without a BOM"
        )
    try:
        document = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        web_page = "it is a web page" if data.lstrip().startswith(b"<") else error
        why = web_page if data else "it is empty"
        raise BadInputError(f"{path} is not JSON ({why}); download it again") from None
    if not isinstance(document, dict):
        raise BadInputError(f"{path} must hold a JSON object; download it again")
    return document


def read_index(folder: Path) -> dict[str, str] | None:
    """Each tensor's file, if the folder has an index."""
    if not os.path.lexists(folder / INDEX):
        return None
    placed = read_json(folder / INDEX, _MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(placed, dict) or any(type(name) is not str for name in placed.values()):
        raise BadInputError(f"{folder / INDEX} has no valid weight_map; download it again")
    names = set(placed.values())
    if any(name.startswith("/") or ".." in name.split("/") or "\0" in name for name in names):
        raise BadInputError(f"{folder / INDEX} names a file outside its folder")
    return placed


def weight_files(folder: Path) -> list[Path]:
    """Those that vLLM will read, whether or not they are there."""
    try:
        listed = list(folder.iterdir())  # a glob would find nothing, and not say why
    except OSError as error:
        raise BadInputError(f"cannot read {folder}: {error.strerror}") from None
    # Its search skips hidden files, such as the ._ ones that macOS leaves beside a copy.
    names = {path.name for path in listed if path.match("[!.]*.safetensors")}
    if consolidated := {name for name in names if name.startswith("consolidated")}:
        names = consolidated
    elif (placed := read_index(folder)) is not None:
        return [folder / name for name in sorted(set(placed.values()))]
    matches = filter(None, map(_NUMBERED.fullmatch, list(names)))
    for start, digits, end, count in {(m[1], len(m[2]), m[3], int(m[4])) for m in matches}:
        first = 0 if f"{start}{0:0{digits}}{end}" in names else 1
        names |= {f"{start}{n:0{digits}}{end}" for n in range(first, first + count)}
    return [folder / name for name in sorted(names)]


def read_header(path: Path) -> Header:
    """A file that is not whole raises, with words that follow its name."""
    try:
        status = path.stat()
    except FileNotFoundError:
        raise Ds4Error("is missing; resume the download") from None
    if not stat.S_ISREG(status.st_mode):
        raise Ds4Error("is not a file; remove it, and resume the download")
    size = status.st_size
    with path.open("rb") as file:
        if file.peek().startswith(_LFS_POINTER):
            raise Ds4Error(_LFS_ADVICE)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if size >= _LENGTH_BYTES and length > _MAX_HEADER_BYTES:
            raise _malformed("it is too long")
        if (data_start := _LENGTH_BYTES + length) > size:
            raise Ds4Error(_TRUNCATED)
        try:
            entries = _ENTRIES.decode(file.read(length))
            entries.pop("__metadata__", None)
            listed = [(name, _TENSOR.decode(entry)) for name, entry in entries.items()]
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise _malformed(str(error)) from None
    tensors = dict(sorted(listed, key=lambda item: item[1].data_offsets))
    if data_start + _data_bytes(tensors) != size:
        raise Ds4Error(_TRUNCATED)
    return Header(data_start, size, tensors)


def _data_bytes(tensors: dict[str, StoredTensor]) -> int:
    """The format allows neither gaps nor overlaps."""
    end, bits = 0, {kind: _bits(*kind) for kind in {(t.dtype, t.shape) for t in tensors.values()}}
    for name, tensor in tensors.items():
        start, stop = tensor.data_offsets
        if start != end or 8 * (stop - start) != bits[tensor.dtype, tensor.shape]:
            raise _malformed(f"the offsets of {name} do not fit")
        end = stop
    return end


def _bits(dtype: str, shape: tuple[int, ...]) -> int:
    if not (match := _DTYPE.fullmatch(dtype)) or min(shape, default=0) < 0:
        raise _malformed(f"there is no {dtype} {list(shape)}")
    return math.prod(shape) * int(match[1] or 8)


def _malformed(why: str) -> Ds4Error:
    return Ds4Error(f"has a malformed header ({why:.120}); download it again")
