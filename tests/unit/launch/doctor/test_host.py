"""The checks that read files and tables, on the files and tables of hosts with known faults."""

import ipaddress
import re
import socket
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.real_data import DATA, needs_real_data
from vllm_ds4_overlay.launch.doctor import network, software, topology

GPU = "0000:02:00.0"
TWO_SOCKETS = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\x1b[0m
GPU0\t X \tSYS\tSYS\tPIX\t0-7\t0
GPU1\tSYS\t X \tNV12\tSYS\t8-15\t1
GPU2\tSYS\tNV12\t X \tSYS\t8-15\t1
NIC0\tPIX\tSYS\tSYS\t X
"""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def sysfs(root, bridge=b"", iommu=None):
    device = root / "sys/devices/pci0000:00/0000:00:01.0" / GPU
    write(device / "config", bytes(64))
    write(device.parent / "config", bridge)
    if iommu:
        write(device / "iommu_group/type", iommu)
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    (root / "sys/bus/pci/devices" / GPU).symlink_to(device)
    return root


def with_acs(control):
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x148 << 20 | 1 << 16 | 0x0001)  # another comes first
    struct.pack_into("<IHH", config, 0x148, 1 << 16 | 0x000D, 0x5F, control)
    return bytes(config)


@pytest.mark.parametrize(
    ("config", "status"),
    [
        (with_acs(0x1D), "warn"),
        (with_acs(0x01), "ok"),
        (bytes(256), "ok"),
        (struct.pack("<I", 0x100 << 20 | 1) * 1024, "ok"),
        (bytes(64), "unknown"),
    ],
    ids=["redirecting", "off", "absent", "a list that loops", "without root"],
)
def test_acs_is_read_from_the_bridges_above_the_gpus(tmp_path, config, status):
    assert topology.check_acs([GPU], sysfs(tmp_path, config)).status == status


@pytest.mark.parametrize(
    ("mode", "status"), [(b"DMA-FQ\n", "warn"), (b"identity\n", "ok"), (None, "ok")]
)
def test_only_a_translating_iommu_is_warned_of(tmp_path, mode, status):
    assert topology.check_iommu([GPU], sysfs(tmp_path, iommu=mode)).status == status
    assert topology.check_iommu(["0000:ff:00.0"], tmp_path).status == "unknown"


def test_closer_gpus_are_suggested():
    assert topology.check_topology(TWO_SOCKETS, ["0", "1"]).fix == "GPUS=1,2 are closer"
    assert topology.check_topology(TWO_SOCKETS, ["2", "1"]).text == "pairs meet over NVLink (1)"
    assert "one socket" in topology.check_topology(TWO_SOCKETS, ["0", "1", "2"]).fix
    assert topology.check_topology("GPU0 X\nGPU1 X", ["0", "1"]).status == "unknown"


@needs_real_data
def test_the_tables_of_real_hosts_are_read_whole():
    for path in (DATA / "topology").iterdir():
        links = topology.read_links(path.read_text())
        assert len(links) == int(path.name[0])
        assert all(links[a][b] == links[b][a] for a in links for b in links)
        assert topology.check_topology(path.read_text(), ["0", "1", "2"]).status != "unknown"


@pytest.mark.parametrize(
    ("nodes", "env", "statuses"),
    [
        (2, {"NCCL_IB_HCA": "roce0"}, ["ok"]),
        (2, {"NCCL_IB_HCA": "roce0:1,roce2"}, ["warn"]),
        (2, {"NCCL_IB_HCA": "=roce", "NCCL_NET": "IB"}, ["fail"]),
        (2, {"NCCL_IB_HCA": "mlx5_0"}, ["warn"]),
        (3, {"NCCL_IB_HCA": "roce0", "NCCL_IB_SUBNET_AWARE_ROUTING": "1"}, ["ok", "warn"]),
        (3, {"NCCL_IB_HCA": "roce0,roce1"}, ["ok", "warn"]),
        (3, {"NCCL_IB_HCA": "roce", "NCCL_IB_SUBNET_AWARE_ROUTING": "1"}, ["ok"]),
    ],
)
def test_a_pair_needs_one_rdma_port_and_a_ring_both(spark, nodes, env, statuses):
    assert [found.status for found in spark(env, nodes)] == statuses


@pytest.fixture
def spark(tmp_path, monkeypatch):
    """A host on which RDMA works, with two active ports and one that is down."""
    for number, state in enumerate((b"4: ACTIVE\n", b"4: ACTIVE\n", b"1: DOWN\n")):
        write(tmp_path / f"sys/class/infiniband/roce{number}/ports/1/state", state)
        write(tmp_path / f"sys/class/infiniband/roce{number}/device/net/eth{number}/mtu", b"")
    write(tmp_path / "dev/infiniband/uverbs0", b"")
    write(tmp_path / "lib/libibverbs.so.1", b"")
    monkeypatch.setattr(network.ctypes.util, "find_library", lambda _: None)

    def check(env, nodes=2, memlock="unlimited", rights="0" * 16, addresses=()):
        limits = Path("/proc/self/limits").read_text()
        limits = re.sub(r"(?<=Max locked memory) +\S+", f" {memlock}", limits)
        write(tmp_path / "proc/self/limits", limits.encode())
        write(tmp_path / "proc/self/status", f"CapEff:\t{rights}\n".encode())
        ports = [ipaddress.ip_interface(address) for address in addresses]
        links = {
            f"eth{n}": [SimpleNamespace(family=socket.AF_INET, address=p.ip, netmask=p.netmask)]
            for n, p in enumerate(ports)
        }
        monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: links)
        return list(
            network.check_rdma({"LD_LIBRARY_PATH": f"{tmp_path}/lib"} | env, nodes, tmp_path)
        )

    return check


def test_active_ports_are_useless_without_the_verbs_library_and_its_devices(spark, tmp_path):
    assert "libibverbs" in spark({"NCCL_NET": "IB", "LD_LIBRARY_PATH": ""})[-1].text
    (tmp_path / "dev/infiniband/uverbs0").unlink()
    found = spark({"NCCL_NET": "IB"})[-1]
    assert found.status == "fail" and "--device=/dev/infiniband" in found.fix


def test_dockers_memlock_limit_is_warned_of_unless_the_process_is_exempt(spark):
    assert "only 8 MiB can be locked" in spark({}, memlock=8 << 20)[-1].text
    assert len(spark({}, memlock=8 << 20, rights="00000000a80465fb")) == 1


@pytest.mark.parametrize(
    ("addresses", "prefix", "fix"),
    [
        (["10.0.0.1/30", "10.0.0.5/30"], "", "NCCL_IB_SUBNET_PREFIX_LEN=30"),
        (["10.0.0.1/30", "10.0.0.5/30"], "30", None),
        (["10.0.1.1/30", "10.0.2.1/30"], "", None),
        (["10.0.1.1/24", "10.0.2.1/24"], "16", "NCCL_IB_SUBNET_PREFIX_LEN=24"),
        (["10.0.0.1/24", "10.0.0.2/24"], "", None),  # both are on one switch
    ],
)
def test_cables_that_nccl_takes_for_one_subnet_fail(spark, addresses, prefix, fix):
    env = {"NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_IB_SUBNET_PREFIX_LEN": prefix}
    failed = [found for found in spark(env, 3, addresses=addresses) if found.status == "fail"]
    assert [fix in found.fix for found in failed] == [True] * bool(fix)


def test_another_hosts_address_and_interface_are_caught():
    assert list(network.check_interfaces({"GLOO_SOCKET_IFNAME": "lo"}, "127.0.0.1")) == []
    found = network.check_interfaces({"NCCL_SOCKET_IFNAME": "absent0"}, "192.0.2.77")
    assert [one.status for one in found] == ["fail", "fail"]


def test_a_port_in_use_is_reported_with_its_owner():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert "is in use by process" in network.check_port("127.0.0.1", port, "PORT").text
    assert network.check_port("127.0.0.1", port, "PORT").status == "ok"


def test_dockers_default_shared_memory_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(network.shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    found = network.check_shared_memory(tmp_path)
    assert found.status == "fail" and "--ipc=host" in found.fix


@pytest.mark.parametrize(
    ("listed", "status"),
    [("", "fail"), ("other", "fail"), ("other, ds4_overlay", "fail"), ("other,ds4_overlay", "ok")],
)
def test_a_plugin_list_that_excludes_us_fails(listed, status):
    assert software.check_plugin({"VLLM_PLUGINS": listed}).status == status


def test_wheels_for_two_cudas_are_caught_unless_they_are_meant_to_coexist():
    versions = software.installed()
    cuda = software.cuda_major(versions)
    assert software.check_wheels(versions, cuda).status == "ok"
    stray = f"nvidia-nccl-cu{25 - cuda}"
    found = software.check_wheels(versions | {stray: "2.0"}, cuda)
    assert found.status == "fail" and found.fix.startswith(f"pip uninstall {stray} && ")
    assert f"nvidia-nccl-cu{cuda}==" in found.fix
    assert software.check_wheels({"cupy-cuda12x": "1"}, 13).status == "warn"


def test_an_untested_vllm_is_warned_of():
    assert next(software.check_versions({"vllm": "0.99.0"})).status == "warn"
    assert next(software.check_versions({})).status == "fail"


def test_another_environments_vllm_on_path_is_warned_of(tmp_path, monkeypatch):
    write(tmp_path / "vllm", b"#!/bin/sh\n")
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [finding.status for finding in software.check_path()] == ["warn"]
    (tmp_path / "vllm").unlink()
    assert not list(software.check_path())
