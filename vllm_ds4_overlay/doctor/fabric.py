"""What RDMA needs besides an active port: its library, locked memory and distinct subnets."""

import ctypes.util
import ipaddress
import socket
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from pathlib import Path

import psutil

from vllm_ds4_overlay.doctor.finding import Finding, Status
from vllm_ds4_overlay.units import GIB, format_bytes

_PREFIX_VARIABLE, _DEFAULT_PREFIX = "NCCL_IB_SUBNET_PREFIX_LEN", 24
_CAP_IPC_LOCK = 1 << 14
_VERBS = "libibverbs.so.1"


def check_verbs(env: Mapping[str, str], root: Path, bad: Status) -> Iterator[Finding]:
    """sysfs lists the host's ports even in a container that cannot use them."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
    on_path = any(Path(folder, _VERBS).exists() for folder in folders)
    if not (on_path or ctypes.util.find_library("ibverbs")):
        text = f"there is no {_VERBS}, through which NCCL reaches the ports"
        yield Finding("rdma", bad, text, "install libibverbs1 and ibverbs-providers, or rdma-core")
    if not any((root / "dev/infiniband").glob("uverbs*")):
        text = "there is no /dev/infiniband/uverbs*, through which NCCL reaches the ports"
        yield Finding(
            "rdma", bad, text, "modprobe ib_uverbs; in Docker, add --device=/dev/infiniband"
        )


def check_memlock(root: Path) -> Iterator[Finding]:
    """The server inherits this process's limit."""
    limits = (root / "proc/self/limits").read_text().partition("Max locked memory")[2].split()
    rights = (root / "proc/self/status").read_text().partition("CapEff:")[2].split()
    exempt = bool(rights) and int(rights[0], 16) & _CAP_IPC_LOCK
    if limits and limits[0].isdigit() and int(limits[0]) < GIB and not exempt:
        text = f"only {format_bytes(int(limits[0]))} can be locked, and NCCL pins its RDMA buffers"
        fix = (
            "run `ulimit -l unlimited`; in Docker, add --ulimit memlock=-1; in a unit, "
            "LimitMEMLOCK=infinity"
        )
        yield Finding("memlock", Status.WARN, text, fix)


def check_subnets(
    env: Mapping[str, str], devices: Collection[str], root: Path
) -> Iterator[Finding]:
    """NCCL picks the port for a peer by a prefix of its own, whatever the ports' netmasks are."""
    written = env.get(_PREFIX_VARIABLE, "").strip()
    prefix = int(written) if written.isdecimal() and int(written) <= 32 else _DEFAULT_PREFIX
    folders = [root / "sys/class/infiniband" / device / "device/net" for device in sorted(devices)]
    addresses = psutil.net_if_addrs()
    ports = [
        (link.name, ipaddress.ip_interface(f"{entry.address}/{entry.netmask}"))
        for folder in folders
        for link in folder.glob("*")
        for entry in addresses.get(link.name, ())
        if entry.family == socket.AF_INET and entry.netmask
    ]
    for (name, port), (other_name, other) in combinations(ports, 2):
        alike = other.ip in ipaddress.ip_network((port.ip, prefix), strict=False)
        if name != other_name and alike and port.network != other.network:
            longest = max(port.network.prefixlen, other.network.prefixlen)
            text = (
                f"{name} ({port}) and {other_name} ({other}) are one subnet to NCCL, which "
                f"compares the first {prefix} bits, so it may send to a peer over the wrong cable"
            )
            fix = f"set {_PREFIX_VARIABLE}={longest}, or give each cable a /{prefix} of its own"
            yield Finding("rdma", Status.FAIL, text, fix)
            return
