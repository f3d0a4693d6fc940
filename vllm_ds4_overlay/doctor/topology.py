"""How the GPUs are wired, from the table of `nvidia-smi topo -m`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, islice

from vllm_ds4_overlay.doctor.finding import Finding, Status

Links = Mapping[str, Mapping[str, str]]
# From near to far.
_KINDS = {
    "NV": "NVLink",
    "PIX": "one PCIe switch",
    "PXB": "several PCIe switches",
    "PHB": "one host bridge",
    "NODE": "several host bridges",
    "SYS": "the link between CPU sockets",
}
_MOST_TRIED = 20000


def read_links(table: str) -> Links:
    """GPUs come first among the columns, in the order of the rows."""
    rows = {}
    for line in table.splitlines():
        name, *cells = line.split() or [""]
        if re.fullmatch(r"GPU\d+", name) and "X" in cells:
            rows[name.removeprefix("GPU")] = [cell.rstrip("0123456789") for cell in cells]
    links = {name: dict(zip(rows, cells, strict=False)) for name, cells in rows.items()}
    whole = all(links[a].get(b) in _KINDS for a in rows for b in rows if a != b)
    return links if whole else {}


def check_topology(table: str, chosen: Sequence[str]) -> Finding:
    links = read_links(table)
    if not set(chosen) <= set(links):
        text = "nvidia-smi gave no table of links"
        return Finding("topology", Status.UNKNOWN, text, "run `nvidia-smi topo -m` on the host")
    counts = Counter(links[a][b] for a, b in combinations(chosen, 2))
    text = "pairs meet over " + ", ".join(
        f"{meaning} ({counts[kind]})" for kind, meaning in _KINDS.items() if counts[kind]
    )

    def distances(gpus: Iterable[str]) -> list[int]:
        """Farthest first: an all-reduce waits for its slowest pair."""
        found = (list(_KINDS).index(links[a][b]) for a, b in combinations(gpus, 2))
        return sorted(found, reverse=True)

    nearest = min(islice(combinations(links, len(chosen)), _MOST_TRIED), key=distances)
    if distances(nearest)[0] < distances(chosen)[0]:
        return Finding("topology", Status.WARN, text, f"GPUS={','.join(nearest)} are closer")
    if counts["SYS"]:
        fix = "if slots allow, put the cards under one socket; else try NUMA_BIND=1"
        return Finding("topology", Status.WARN, text, fix)
    return Finding("topology", Status.OK, text)
