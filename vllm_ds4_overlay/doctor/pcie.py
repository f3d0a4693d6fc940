"""ACS and the IOMMU, which send peer traffic through the CPU, where it crawls or deadlocks."""

import struct
from collections.abc import Sequence
from pathlib import Path

from vllm_ds4_overlay.doctor.finding import Finding, Status

_DEVICES = "sys/bus/pci/devices"
_EXTENDED, _ACS = 0x100, 0x000D  # where extended capabilities start, and this one's id
_CONTROL, _REDIRECTS = 6, 0b1100  # of peer requests and of their completions
_UNPRIVILEGED_BYTES = 64


def check_acs(buses: Sequence[str], root: Path) -> Finding:
    devices = [(root / _DEVICES / bus).resolve() for bus in buses]
    bridges = sorted({p for device in devices for p in device.parents if (p / "config").exists()})
    try:
        configs = {bridge.name: (bridge / "config").read_bytes() for bridge in bridges}
    except OSError:
        configs = {}
    if not configs or min(map(len, configs.values())) <= _UNPRIVILEGED_BYTES:
        text = "the GPUs' bridges cannot be read without root, or from inside a virtual machine"
        return Finding(
            "acs", Status.UNKNOWN, text, "run `sudo lspci -vvv | grep ACSCtl` on the host"
        )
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
    groups = [device / "iommu_group" for device in devices if (device / "iommu_group").exists()]
    try:
        modes = {(group / "type").read_text().strip() for group in groups}
    except OSError:
        modes = None
    if modes is None or not all(device.exists() for device in devices):
        text = "sysfs does not show the GPUs' IOMMU groups"
        return Finding(
            "iommu", Status.UNKNOWN, text, "run `sudo dmesg | grep -i iommu` on the host"
        )
    if modes - {"identity"}:
        fix = "if P2P fails or is slow, boot with iommu=pt or the IOMMU off, or set P2P=0"
        return Finding("iommu", Status.WARN, "it translates the GPUs' addresses", fix)
    return Finding("iommu", Status.OK, "passthrough" if modes else "off")
