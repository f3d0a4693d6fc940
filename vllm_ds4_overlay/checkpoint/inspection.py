"""Judges a downloaded checkpoint, for `verify`, the doctor and the start alike."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vllm_ds4_overlay.base.drafts import Draft, Fixes, wrong_draft
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.units import KIB, MIB
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.checkpoint.formats import describe_correction, stored_formats
from vllm_ds4_overlay.checkpoint.headers import Header, read_header, read_json, weight_files
from vllm_ds4_overlay.checkpoint.ledger import Ledger, inexact_scale, some_names
from vllm_ds4_overlay.checkpoint.zeros import first_unwritten, sample_spacing
from vllm_ds4_overlay.models import DEFAULT_ARCHITECTURE, read_model
from vllm_ds4_overlay.models.base import Model, TensorNames
from vllm_ds4_overlay.sharding.storage import Format
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_MOST_SHOWN = 5
_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MAX_TOKENIZER_BYTES = 128 * MIB
_UNWRITTEN = (
    "has zeros in place of weights, as an unfinished download leaves it; download it again "
    f"(or, if its checksum is right, set {Variable.ALLOW_ZEROS}=1)"
)


@dataclass
class Inspection:
    files: int = 0
    tensors: int = 0
    stored_bytes: int = 0
    draft: Draft | None = None  # by the tensors, whatever the config says
    model: Model | None = None  # likewise for the format of its experts
    problems: list[str] = field(default_factory=list)
    # Those of the problems that only say that the shard plan does not know this layout.
    unplanned: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    split: dict[Path, dict[str, TensorSpec]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def split_bytes(self) -> int:
        return sum(spec.nbytes for held in self.split.values() for spec in held.values())

    def verdict(self, planned: bool, wanted: Draft | None, fixes: Fixes) -> list[str]:
        """Why it cannot be served, with or without the shard plan, and with the `wanted` draft.

        At a size that divides, vLLM loads some layouts that the plan cannot. In such a layout, or
        in damaged files, a draft may only seem to be missing.
        """
        if self.problems:
            return [one for one in self.problems if planned or one not in self.unplanned]
        fault = wrong_draft(wanted, self.draft, fixes)
        return [f"it {fault}"] if fault else []


def inspect(
    folder: Path,
    model: Model | None,
    with_draft: bool = True,
    *,
    with_tokenizer: bool = True,
    deep: bool = False,
) -> Inspection:
    """Without `with_draft`, the draft's tensors are only named, as the loader skips them.

    Without a `model`, as for a quantization that has no plan, only the files are checked.
    With `deep`, the search for written zeros misses none, and reads an eighth of the checkpoint.
    """
    found = Inspection()
    headers = _read_files(folder, found, deep)
    names = {name for header in headers.values() for name in header.tensors}
    naming = (model or DEFAULT_ARCHITECTURE).TENSOR_NAMES
    drafted = [name for name in names if name.startswith(naming.draft_prefix)]
    found.tensors = len(names)
    found.draft = next((d for n in drafted for m, d in naming.draft_marks.items() if m in n), None)
    if model is not None:
        misfits = list(_misfits(headers, model, with_draft, bool(drafted), found))
        found.problems += misfits
        if _has_own_layout(model, names):
            found.unplanned += misfits
    if with_tokenizer:
        found.problems += tokenizer_problems(folder)
        if not os.path.lexists(folder / _TOKENIZER):
            found.notes.append(f"there is no {_TOKENIZER}, so the server will need --tokenizer")
    return found


def first_few(faults: list[str]) -> list[str]:
    more = len(faults) - _MOST_SHOWN
    return faults[:_MOST_SHOWN] + [f"and {more} more tensors like these"] * (more > 0)


def _read_files(folder: Path, found: Inspection, deep: bool) -> dict[Path, Header]:
    paths, headers = weight_files(folder), {}
    faults: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        try:
            headers[path] = read_header(path)
        except Ds4Error as error:
            faults[str(error)].append(path.name)
        except OSError as error:
            faults[f"cannot be read: {error.strerror}"].append(path.name)
    found.files = len(paths)
    found.stored_bytes = sum(header.file_bytes for header in headers.values())
    if not Variable.ALLOW_ZEROS.switch():
        spacing = sample_spacing(0 if deep else found.stored_bytes)
        for path, header in headers.items():
            if first_unwritten(path, header, spacing) is not None:
                faults[_UNWRITTEN].append(path.name)
    for fault, names in faults.items():
        found.problems.append(f"{some_names(names)}{': each' * (len(names) > 1)} {fault}")
    if not paths:
        found.problems.append(f"{folder} holds no .safetensors file; download the weights")
    return headers


def _has_own_layout(model: Model, names: set[str]) -> bool:
    """Some layers are left unquantized, or the tensors have the names of vLLM's modules."""
    quantization = model.config.get("quantization_config") or {}
    mixed = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert")
    return bool(mixed) or any(name.startswith(("model.", "lm_head.")) for name in names)


def _misfits(
    headers: Mapping[Path, Header], model: Model, with_draft: bool, drafted: bool, found: Inspection
) -> Iterator[str]:
    """What the tensors and the config disagree on. One cause gives one line."""
    target, draft = stored_formats(headers.values(), names := model.TENSOR_NAMES)
    if changes := model.corrections(target, draft):
        model = read_model({**model.config, **changes})
        found.notes.append(describe_correction(model))
    found.model = model
    if target not in (None, model.expert_format):
        yield (
            f"the routed experts are stored as {target}, but config.json describes "
            f"{model.expert_format}; use the quantization_config that was released with these "
            "weights"
        )
        return
    if with_draft and (fault := _draft_fault(model, found.draft, draft)):
        yield fault
        with_draft = False
    ledger = Ledger([*model.target_tensors, *model.draft_tensors])
    faults = _enter_tensors(headers, ledger, names, with_draft, found)
    yield from first_few(list(faults.values()))
    if headers and len(headers) == found.files:  # an unread file's tensors are already told
        yield from _missing(ledger, names, set(faults), with_draft and drafted)
        if model.draft and not drafted:
            found.notes.append(f"config.json describes a {model.draft} draft, but none is stored")


def _draft_fault(model: Model, kind: Draft | None, stored: Format | None) -> str | None:
    if kind not in (None, model.draft):
        return (
            f"the tensors under {model.TENSOR_NAMES.draft_prefix}* are a {kind} draft, but "
            f"config.json describes {model.draft or 'none'}; use the config.json that was released "
            "with these weights"
        )
    if stored not in (None, model.draft_expert_format):
        return (
            f"the draft's experts are stored as {stored}, which cannot be built beside a target "
            f"of {model.expert_format}; serve without the draft"
        )
    return model.draft_fault(model.config) if kind else None


def _enter_tensors(
    headers: Mapping[Path, Header],
    ledger: Ledger,
    names: TensorNames,
    with_draft: bool,
    found: Inspection,
) -> dict[str, str]:
    """Returns the fault of each tensor that has one."""
    homes: dict[str, Path] = {}
    faults: dict[str, str] = {}
    for path, header in headers.items():
        tried = set()
        for name, tensor in header.tensors.items():
            if homes.setdefault(name, path) is not path:
                faults[name] = f"{name} is in both {homes[name].name} and {path.name}"
                continue
            if names.foreign.match(name) or (
                not with_draft and name.startswith(names.draft_prefix)
            ):
                continue
            try:
                spec, _ = ledger.enter(name, tensor.dtype, tensor.shape)
            except BadInputError as error:
                faults[name] = str(error)
                continue
            if spec.split:
                found.split[path][name] = spec
            if spec.dtype == "F8_E8M0" and tensor.dtype == "F32" and spec.name not in tried:
                tried.add(spec.name)
                if not _starts_with_powers_of_two(path, header, name):
                    faults[name] = inexact_scale(name)
    return faults


def _starts_with_powers_of_two(path: Path, header: Header, name: str) -> bool:
    """Of an FP32 tensor. The loader checks the rest of it."""
    start, stop = header.tensors[name].data_offsets
    with path.open("rb") as file:
        file.seek(header.data_start + start)
        values = memoryview(file.read(min(stop - start, KIB))).cast("f")
    return all(math.frexp(value)[0] in (0, 0.5) for value in values)


def _missing(
    ledger: Ledger, names: TensorNames, misshapen: set[str], needs_draft: bool
) -> Iterator[str]:
    def needed(spec: TensorSpec) -> list[int | None]:
        if spec.name.startswith(names.draft_prefix) and not needs_draft:
            return []
        experts: list[int | None] = [*range(spec.experts)] or [None]
        return [e for e in experts if spec.name_for(e) not in misshapen] if misshapen else experts

    try:
        ledger.check_complete(needed)
    except BadInputError as error:
        yield str(error)


def tokenizer_problems(folder: Path) -> Iterator[str]:
    """Also of `generation_config.json`, whose defaults vLLM drops in silence if it is damaged."""
    names = [_TOKENIZER, _TOKENIZER_CONFIG, "generation_config.json"]
    for name in names:
        if not os.path.lexists(folder / name):
            continue
        try:
            document = read_json(folder / name, _MAX_TOKENIZER_BYTES)
        except BadInputError as error:
            yield str(error).replace(str(folder / name), name)
            continue
        if name == _TOKENIZER and not isinstance(document.get("model"), dict):
            yield f"{name} holds no tokenizer; download it again"
        if name == _TOKENIZER_CONFIG and "added_tokens_decoder" not in document:
            names.extend(("special_tokens_map.json", "added_tokens.json"))  # read in its place
