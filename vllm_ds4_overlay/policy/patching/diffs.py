"""Reads a diff: a few header fields, its reason, then the output of `git diff --full-index`.

The blob ids on its `index` lines say exactly which file it starts from and which it gives.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error

_HEAD = re.compile(r"Subject: (?:\[\w+\] )?(.+)\nBase: (.+)\nUntil: (.+)\n\n((?s:.+))")
_FILE = re.compile(
    rb"a/vllm/(\S+) b/vllm/\1\nindex (\w{40})\.\.(\w{40}) \d+\n--- .*\n\+\+\+ .*\n((?s:@@ .+))"
)
_HUNK_START = re.compile(rb"^@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@.*\n", re.MULTILINE)


def blob_id(content: bytes) -> str:
    """What `git hash-object` prints."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


@dataclass(frozen=True)
class Side:
    """A file before or after a diff."""

    blob: str
    hunks: tuple[tuple[int, tuple[bytes, ...]], ...]  # each one's first line, from 1, and lines


@dataclass(frozen=True)
class Change:
    path: str  # inside the vllm package
    base: Side
    patched: Side

    def rewrite(self, content: bytes, *, forward: bool) -> bytes:
        """Applies or reverts it. `content` is known by its blob id, so no hunk is searched for."""
        source, target = (self.base, self.patched) if forward else (self.patched, self.base)
        lines = content.splitlines(keepends=True)
        for (first, old), (_, new) in zip(source.hunks[::-1], target.hunks[::-1], strict=True):
            lines[first - 1 : first - 1 + len(old)] = new
        if blob_id(result := b"".join(lines)) != target.blob:
            raise Ds4Error(f"the diff of {self.path} is damaged; reinstall vllm-ds4-overlay")
        return result


@dataclass(frozen=True)
class Diff:
    name: str
    subject: str
    base: str  # the vLLM release that it was made against
    until: str  # when it can go
    reason: str
    changes: tuple[Change, ...]


def read_diff(path: Path) -> Diff:
    text, *sections = re.split(rb"(?m)^diff --git ", path.read_bytes())
    head = _HEAD.fullmatch(text.decode())
    files = [match for section in sections if (match := _FILE.fullmatch(section))]
    if not head or not files or len(files) < len(sections):
        raise Ds4Error(
            f"{path} must hold Subject, Base and Until lines, a reason, and "
            "`git diff --full-index` of files that exist under vllm/"
        )
    changes = tuple(
        Change(file[1].decode(), _side(file[2], file[4], b"-"), _side(file[3], file[4], b"+"))
        for file in files
    )
    return Diff(path.stem, head[1], head[2], head[3], head[4].strip(), changes)


def _side(blob: bytes, text: bytes, sign: bytes) -> Side:
    hunks = []
    for start, body in zip(_HUNK_START.findall(text), _HUNK_START.split(text)[1:], strict=True):
        first = int(start.split(sign)[1].split()[0].split(b",")[0])
        lines = body.splitlines(keepends=True)
        hunks.append((first, tuple(line[1:] for line in lines if line.startswith((b" ", sign)))))
    return Side(blob.decode(), tuple(hunks))


def bundled_diffs(names: Sequence[str] = ()) -> list[Diff]:
    """Reads the named diffs, or all. A file's name or path stands for its diff."""
    paths = {path.stem: path for path in sorted(bundled("patches").glob("*.diff"))}
    wanted = dict.fromkeys(Path(name).name.removesuffix(".diff") for name in names) or paths
    if unknown := [name for name in wanted if name not in paths]:
        raise BadInputError(f"there is no patch {unknown[0]!r}; choose from {', '.join(paths)}")
    return [read_diff(paths[name]) for name in wanted]
