"""The RAM that processes started from here can take, also inside a container or a unit."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# A cgroup's files for its limit and its use, and the prefix of its totals in memory.stat.
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")


def total_memory(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups(root))])


def available_memory(root: Path = Path("/")) -> int:
    """The least of what the host has, and of what each cgroup round this process allows.

    vLLM's own rule reads only the outermost cgroup, and counts cached files as used. A container
    that has just downloaded a checkpoint would then seem full.
    """
    rooms = (limit - used for limit, used in _cgroups(root))
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit round this process, and what is used of it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, total = _V1 if controllers else _V2
        group = Path(own.lstrip("/"))
        # A container may be told its path on the host, and find its own cgroup at the top.
        for folder in (root / mount / one for one in (group, *group.parents)):
            if (limit := _read(folder / limit_file)).isdigit():
                stat = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                cached = sum(int(stat.get(f"{total}{k}_file", 0)) for k in ("active", "inactive"))
                yield int(limit), int(_read(folder / usage_file) or 0) - cached


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (FileNotFoundError, PermissionError):  # a sandbox may hide its cgroups
        return ""
