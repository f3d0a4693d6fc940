"""Checks shared memory, ports, interfaces and RDMA on this host. No other host is contacted."""

import ctypes.util
import errno
import ipaddress
import shutil
import socket
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from pathlib import Path

import psutil

from vllm_ds4_overlay.base.units import GIB, MIB, format_bytes
from vllm_ds4_overlay.policy.finding import Finding, Status

_QUEUE_BYTES = 160 * MIB  # vLLM's broadcast queue alone
_INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
_PREFIX_VARIABLE, _DEFAULT_PREFIX = "NCCL_IB_SUBNET_PREFIX_LEN", 24
_CAP_IPC_LOCK = 1 << 14
_VERBS = "libibverbs.so.1"


def check_shared_memory(folder: Path) -> Finding:
    fix = "in Docker, add --ipc=host or --shm-size=16g; else `mount -o remount,size=16G /dev/shm`"
    if not folder.is_dir():
        return Finding("shm", Status.FAIL, f"there is no {folder}", fix)
    free = shutil.disk_usage(folder).free
    text = f"{folder} has {format_bytes(free)} free"
    if free < GIB:
        status = Status.FAIL if free < _QUEUE_BYTES else Status.WARN
        return Finding("shm", status, f"{text}, and ranks die of SIGBUS when it fills", fix)
    return Finding("shm", Status.OK, text)


def check_port(host: str, port: int, key: str, bad: Status = Status.FAIL) -> Finding:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))  # and never listens
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            text = f"{host}:{port} is in use{_owner(port)}; the server may be running already"
            return Finding("port", bad, text, f"stop that, or set another {key}")
        fix = f"use an address of this host, and a {key} from 1024 up"
        return Finding("port", bad, f"cannot bind {host}:{port}: {error.strerror}", fix)
    return Finding("port", Status.OK, f"{host}:{port} is free")


def _owner(port: int) -> str:
    for link in psutil.net_connections("tcp"):
        if link.status == psutil.CONN_LISTEN and link.laddr.port == port and link.pid:
            return f" by process {link.pid}"
    return ""


def check_interfaces(env: Mapping[str, str], address: str | None) -> Iterator[Finding]:
    interfaces = psutil.net_if_addrs()
    own = {entry.address for entries in interfaces.values() for entry in entries}
    numeric = address and (":" in address or address[0].isdigit())
    if address and numeric and address not in own and not address.startswith("127."):
        fix = "set NODE<n>_ADDRESS from `ip -br addr`, and NODE_RANK to this host's number"
        yield Finding("network", Status.FAIL, f"{address} is not an address of this host", fix)
    for variable in _INTERFACE_VARIABLES:
        listed = env.get(variable, "")
        exact = variable.startswith("GLOO") or listed.startswith("=")
        names = listed.removeprefix("=").split(",")
        found = [i for i in interfaces if (i in names if exact else i.startswith(tuple(names)))]
        if listed and not listed.startswith("^") and not found:
            text = f"{variable}={listed} names no interface of this host"
            yield Finding("network", Status.FAIL, text, f"use one of {', '.join(interfaces)}")


def check_rdma(env: Mapping[str, str], nodes: int, root: Path) -> Iterator[Finding]:
    states = sorted((root / "sys/class/infiniband").glob("*/ports/*/state"))
    ports = {f"{s.parents[2].name}:{s.parent.name}": "ACTIVE" in s.read_text() for s in states}
    active = [port for port, up in ports.items() if up]
    seen = f"active ports: {', '.join(active) or 'none'}"
    if nodes == 1 or env.get("NCCL_IB_DISABLE") == "1":
        yield Finding("rdma", Status.OK if active else Status.SKIP, f"not used; {seen}")
        return
    listed = env.get("NCCL_IB_HCA", "")
    names = [] if listed.startswith("^") else list(filter(None, listed.lstrip("=").split(",")))
    matching = {n: [p for p in active if _selects(n, p, listed.startswith("="))] for n in names}
    used = {port for found in matching.values() for port in found} if names else set(active)
    bad = Status.FAIL if env.get("NCCL_NET", "").upper() == "IB" else Status.WARN
    if not used:
        text = f"NCCL_IB_HCA={listed} selects no active port; {seen}" if names else seen
        fix = "check the cable and this node's NCCL_IB_HCA; in Docker, add --device=/dev/infiniband"
        yield Finding("rdma", bad, f"{text}, so NCCL will fail or crawl over sockets", fix)
    elif dead := [name for name, found in matching.items() if not found]:
        fix = "list only this node's own ports, with NODE<n>_NCCL_IB_HCA"
        yield Finding("rdma", Status.WARN, f"{', '.join(dead)} is down or absent; {seen}", fix)
    else:
        yield Finding("rdma", Status.OK, f"NCCL will use {', '.join(sorted(used))}")
    routed = env.get("NCCL_IB_SUBNET_AWARE_ROUTING") == "1"
    if used:
        yield from check_verbs(env, root, bad)
        yield from check_memlock(root)
    if routed:
        yield from check_subnets(env, {port.partition(":")[0] for port in used}, root)
    if nodes > 2 and used and len(active) > 1 and (len(used) < 2 or not routed):
        text = "without a switch, a ring of three needs both ports and subnet-aware routing"
        fix = "list both in NCCL_IB_HCA, and set NCCL_IB_SUBNET_AWARE_ROUTING=1"
        yield Finding("rdma", Status.WARN, text, fix)


def _selects(name: str, port: str, exact: bool) -> bool:
    """Whether a name selects a port: device[:port], where the device is a prefix unless `exact`."""
    device, number, *_ = f"{name}:".split(":")
    found, found_number = port.split(":")
    return (found == device if exact else found.startswith(device)) and number in ("", found_number)


def check_verbs(env: Mapping[str, str], root: Path, bad: Status) -> Iterator[Finding]:
    """Checks the verbs library and devices: sysfs lists ports even where they cannot be used."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
    on_path = any(Path(folder, _VERBS).exists() for folder in folders)
    if not (on_path or ctypes.util.find_library("ibverbs")):
        text = f"there is no {_VERBS}, through which NCCL reaches the ports"
        yield Finding("rdma", bad, text, "install libibverbs1 and ibverbs-providers, or rdma-core")
    if not any((root / "dev/infiniband").glob("uverbs*")):
        text = "there is no /dev/infiniband/uverbs*, through which NCCL reaches the ports"
        fix = "modprobe ib_uverbs; in Docker, add --device=/dev/infiniband"
        yield Finding("rdma", bad, text, fix)


def check_memlock(root: Path) -> Iterator[Finding]:
    """Checks the limit on locked memory, which the server inherits from this process."""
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
    """Checks that NCCL tells the ports apart: it goes by a prefix of its own, not by netmasks."""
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
