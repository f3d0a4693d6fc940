"""The checks of GPU and host memory for launches that offload, and a container's limit."""

import psutil
import pytest

from tests.integration.launch.doctor.test_command import doctor, said
from tests.support.launch.commands import free_port, nvidia_smi
from tests.unit.launch.doctor.test_host import write
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB, MIB
from vllm_ds4_overlay.hardware.gpus import Gpu
from vllm_ds4_overlay.launch.command import read_deployment
from vllm_ds4_overlay.launch.doctor.cards import check_host_memory, check_memory
from vllm_ds4_overlay.launch.host_memory import available_memory
from vllm_ds4_overlay.launch.profile import load_profile


def deployment(flags, profile="3x-rtxpro6000"):
    return read_deployment(load_profile(profile, ["CARD_MEMORY="]), flags.split())


def test_doctor_makes_both_checks_of_a_launch_that_offloads(tmp_path):
    if available_memory() > 140 * GIB:
        pytest.skip("this host would hold the weights")
    words = ["3x-rtxpro6000", f"PORT={free_port()}", "CPU_OFFLOAD_GB=80", "--quick"]
    found = doctor(*words, PATH=nvidia_smi(tmp_path, [32607] * 3))
    assert "host memory: with --cpu-offload-gb, this node needs 15" in said(found, "fail")
    assert "memory: fits" in said(found, "ok")


@pytest.mark.parametrize(
    ("flags", "gib", "status"),
    [
        ("--cpu-offload-gb 10", 29, "fail"),
        ("--cpu-offload-gb 10", 31, "warn"),
        ("--cpu-offload-gb 10", 61, None),
        ("--cpu-offload-gb 1000", 400, None),  # no more than the weights
        ("--cpu-offload-gb 10 --cpu-offload-params embed", 29, "warn"),
        ("--kv-offloading-size 40", 39, "fail"),
        ("--kv-offloading-size 40", 41, None),
        ("--cpu-offload-gb 10 --kv-offloading-size 40", 69, "fail"),
    ],
)
def test_what_is_offloaded_must_fit_the_host(flags, gib, status):
    found = [one.status for one in check_host_memory(deployment(flags), gib * GIB)]
    assert found == [status] * bool(status)


def test_offloaded_weights_and_tables_share_the_host():
    alone, both = (deployment(flags, "5x-80gb-v41") for flags in ("", "--cpu-offload-gb 4"))
    assert not list(check_host_memory(alone, 200 * GIB))
    [found] = check_host_memory(both, 200 * GIB)
    assert found.status == "fail" and "beside --cpu-offload-gb" in found.text


@pytest.mark.parametrize(
    ("flags", "chip", "status"),
    [
        ("", "12.0", "warn"),
        ("--cpu-offload-gb 2", "12.0", "warn"),
        ("--cpu-offload-gb 30", "12.0", "ok"),
        ("--cpu-offload-gb 30", "12.1", "warn"),  # a DGX Spark's memory is the host's
        ("--cpu-offload-gb 30 --cpu-offload-params embed", "12.0", "unknown"),
        ("--offload-group-size 4", "12.0", "unknown"),
    ],
)
def test_offloading_makes_room_on_the_gpus_and_no_check_is_left_out_unsaid(flags, chip, status):
    gpus = [Gpu(str(n), "", "Card", "", chip, "580", 48 * GIB, 0) for n in range(3)]
    assert [one.status for one in check_memory(deployment(flags), gpus)] == [status]


@pytest.mark.parametrize("size", ["nan", "inf", "-1"])
def test_a_size_that_is_none_is_refused(size):
    with pytest.raises(BadInputError, match="--cpu-offload-gb"):
        list(check_host_memory(deployment(f"--cpu-offload-gb={size}"), GIB))


def cgroup(root, version, path, limit, used=90 * MIB):
    """Of what it uses, 30 MiB are cached files."""
    total, mount = ("total_", "memory") if version == 1 else ("", "")
    names = ("limit_in_bytes", "usage_in_bytes") if version == 1 else ("max", "current")
    stat = f"shmem {MIB}\n{total}active_file {10 * MIB}\n{total}inactive_file {20 * MIB}"
    for name, value in zip((*names, "stat"), (limit, used, stat), strict=True):
        write(root / "sys/fs/cgroup" / mount / path / f"memory.{name}", f"{value}\n".encode())


@pytest.mark.parametrize(
    ("version", "own", "limited"),
    [
        (2, "0::/", ""),
        (2, "0::/system.slice/ds4.service", "system.slice/ds4.service"),
        (2, "0::/pod/container", "pod"),
        (1, "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/", ""),
        (1, "4:memory:/pod/container", "pod"),
    ],
)
def test_a_cgroups_limit_counts_and_its_cached_files_do_not(tmp_path, version, own, limited):
    write(tmp_path / "proc/self/cgroup", f"{own}\n".encode())
    cgroup(tmp_path, version, "pod/container", "max" if version == 2 else (1 << 63) - 4096)
    cgroup(tmp_path, version, "other", MIB)
    assert 100 * MIB < available_memory(tmp_path) <= psutil.virtual_memory().total
    cgroup(tmp_path, version, limited, 100 * MIB)
    assert available_memory(tmp_path) == 40 * MIB
