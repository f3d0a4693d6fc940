"""Checks how the GPUs are wired: the table of `nvidia-smi topo -m`, ACS and the IOMMU.

The last two send peer traffic through the CPU, where it crawls or deadlocks.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, islice
from pathlib import Path

from vllm_ds4_overlay.policy.finding import Finding, Status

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
_DEVICES = "sys/bus/pci/devices"
_EXTENDED, _ACS = 0x100, 0x000D  # where extended capabilities start, and this one's id
_CONTROL, _REDIRECTS = 6, 0b1100  # of peer requests and of their completions
_UNPRIVILEGED_BYTES = 64


def read_links(table: str) -> Links:
    """Parses the table, whose first columns are the GPUs, in the order of the rows."""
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
        """Each pair's distance, farthest first: an all-reduce waits for its slowest pair."""
        found = (list(_KINDS).index(links[a][b]) for a, b in combinations(gpus, 2))
        return sorted(found, reverse=True)

    nearest = min(islice(combinations(links, len(chosen)), _MOST_TRIED), key=distances)
    if distances(nearest)[0] < distances(chosen)[0]:
        return Finding("topology", Status.WARN, text, f"GPUS={','.join(nearest)} are closer")
    if counts["SYS"]:
        fix = "if slots allow, put the cards under one socket; else try NUMA_BIND=1"
        return Finding("topology", Status.WARN, text, fix)
    return Finding("topology", Status.OK, text)


def check_acs(buses: Sequence[str], root: Path) -> Finding:
    devices = [(root / _DEVICES / bus).resolve() for bus in buses]
    bridges = sorted({p for device in devices for p in device.parents if (p / "config").exists()})
    try:
        configs = {bridge.name: (bridge / "config").read_bytes() for bridge in bridges}
    except OSError:
        configs = {}
    if not configs or min(map(len, configs.values())) <= _UNPRIVILEGED_BYTES:
        text = "the GPUs' bridges cannot be read without root, or from inside a virtual machine"
        fix = "run `sudo lspci -vvv | grep ACSCtl` on the host"
        return Finding("acs", Status.UNKNOWN, text, fix)
    if redirecting := [name for name, config in configs.items() if _redirects(config)]:
        fix = "if P2P fails or is slow, turn ACS off in the BIOS, or set P2P=0"
        return Finding("acs", Status.WARN, f"{', '.join(redirecting)} redirect peer traffic", fix)
    return Finding("acs", Status.OK, f"none of the {len(configs)} bridges redirects peer traffic")


def _redirects(config: bytes) -> bool:
    offset, seen = _EXTENDED, set()
    while _EXTENDED <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        (header,) = struct.unpack_from("<I", config, offset)
        if header & 0xFFFF == _ACS:
            return bool(config[offset + _CONTROL] & _REDIRECTS)
        offset = header >> 20
    return False


def check_iommu(buses: Sequence[str], root: Path) -> Finding:
    devices = [root / _DEVICES / bus for bus in buses]
    try:
        groups = [path for one in devices for path in one.iterdir() if path.name == "iommu_group"]
        modes = {(group / "type").read_text().strip() for group in groups}
    except OSError:
        text = "sysfs does not show the GPUs' IOMMU groups"
        fix = "run `sudo dmesg | grep -i iommu` on the host"
        return Finding("iommu", Status.UNKNOWN, text, fix)
    if modes - {"identity"}:
        fix = "if P2P fails or is slow, boot with iommu=pt or the IOMMU off, or set P2P=0"
        return Finding("iommu", Status.WARN, "it translates the GPUs' addresses", fix)
    return Finding("iommu", Status.OK, "passthrough" if modes else "off")
