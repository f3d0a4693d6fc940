"""Checks a downloaded checkpoint against its config, from the files' headers alone."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vllm_ds4_overlay.checkpoint.headers import read_header, weight_files
from vllm_ds4_overlay.checkpoint.ledger import Ledger, some_names
from vllm_ds4_overlay.checkpoint.source import LFS_ADVICE, is_lfs_pointer
from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.plan.geometry import Draft
from vllm_ds4_overlay.plan.model import Model
from vllm_ds4_overlay.plan.tensors import DTYPE_BYTES, Catalogue, TensorSpec

_MOST_SHOWN = 5
_DRAFT_PREFIX = "mtp."
_DRAFT_MARKS = {".main_proj.": Draft.DSPARK, ".markov_head.": Draft.DSPARK, ".e_proj.": Draft.MTP}


@dataclass
class Inspection:
    files: int = 0
    tensors: int = 0
    stored_bytes: int = 0
    draft: Draft | None = None  # by the tensors, whatever the config says
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    split: dict[Path, dict[str, TensorSpec]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def split_bytes(self) -> int:
        return sum(spec_bytes(spec) for held in self.split.values() for spec in held.values())


def spec_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * DTYPE_BYTES[spec.dtype]


def inspect(folder: Path, model: Model, with_draft: bool = True) -> Inspection:
    """Without `with_draft`, the draft's tensors are only named, as the loader skips them."""
    found, ledger = Inspection(), Ledger([*model.target_tensors, *model.draft_tensors])
    homes: dict[str, Path] = {}
    unread: dict[str, list[str]] = defaultdict(list)
    faults: dict[str, str] = {}
    for path in weight_files(folder):
        found.files += 1
        try:
            header = list(read_header(path))
        except (Ds4Error, OSError) as error:
            unread[str(error)].append(path.name)
            continue
        found.stored_bytes += path.stat().st_size
        for name, dtype, shape in header:
            if homes.setdefault(name, path) is not path:
                faults[name] = f"{name} is in both {homes[name].name} and {path.name}"
                continue
            if Catalogue.is_foreign(name) or (not with_draft and name.startswith(_DRAFT_PREFIX)):
                continue
            try:
                spec, _ = ledger.enter(name, dtype, shape)
            except BadInputError as error:
                faults[name] = str(error)
                continue
            if spec.split:
                found.split[path][name] = spec
    found.tensors = len(homes)
    drafted = [name for name in homes if name.startswith(_DRAFT_PREFIX)]
    found.draft = next((d for name in drafted for m, d in _DRAFT_MARKS.items() if m in name), None)
    for fault, names in unread.items():
        found.problems.append(f"{some_names(names)}{': each' * (len(names) > 1)} {fault}")
    if not found.files:
        found.problems.append(f"{folder} holds no .safetensors file; download the weights")
    stated = model.geometry.draft
    mislabelled = with_draft and found.draft not in (None, stated)
    if mislabelled:
        found.problems.append(
            f"the tensors under mtp.* are a {found.draft} draft, but config.json describes "
            f"{stated or 'none'}; use the config.json that was released with these weights"
        )
        faults = {name: f for name, f in faults.items() if not name.startswith(_DRAFT_PREFIX)}
    found.problems += first_few(list(faults.values()))
    if found.files and not unread:  # what an unread file holds is missing too, and already told
        needs_draft = with_draft and bool(drafted) and not mislabelled
        found.problems += _missing(ledger, set(faults), needs_draft)
        if stated and not drafted:
            found.notes.append(f"config.json describes a {stated} draft, but none is stored")
    _check_tokenizer(folder / "tokenizer.json", found)
    return found


def first_few(faults: list[str]) -> list[str]:
    more = len(faults) - _MOST_SHOWN
    return faults[:_MOST_SHOWN] + [f"and {more} more tensors like these"] * (more > 0)


def _missing(ledger: Ledger, misshapen: set[str], needs_draft: bool) -> Iterator[str]:
    def needed(spec: TensorSpec) -> list[int | None]:
        if spec.name.startswith(_DRAFT_PREFIX) and not needs_draft:
            return []
        experts: list[int | None] = [*range(spec.experts)] or [None]
        return [e for e in experts if spec.name_for(e) not in misshapen] if misshapen else experts

    try:
        ledger.check_complete(needed)
    except BadInputError as error:
        yield str(error)


def _check_tokenizer(path: Path, found: Inspection) -> None:
    if not path.is_file():
        found.notes.append(f"there is no {path.name}, so the server will need --tokenizer")
    elif is_lfs_pointer(path):
        found.problems.append(f"{path.name} {LFS_ADVICE}")
