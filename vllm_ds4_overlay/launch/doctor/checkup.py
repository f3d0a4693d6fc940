"""Which checks are run, and in what order. Findings come as they are made."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_ds4_overlay.base.drafts import FIX_BY_MODE
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.base.units import format_bytes
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.checkpoint.inspection import inspect
from vllm_ds4_overlay.checkpoint.source import find_folder
from vllm_ds4_overlay.hardware.gpus import Gpu, nvidia_smi, visible_gpus
from vllm_ds4_overlay.hardware.p2p import p2p_objection
from vllm_ds4_overlay.launch.command import Launch, process_environment
from vllm_ds4_overlay.launch.deployment import Deployment, hub_cache
from vllm_ds4_overlay.launch.doctor import cards, links, network, software, topology
from vllm_ds4_overlay.launch.host_memory import available_memory, total_memory
from vllm_ds4_overlay.launch.keys import Settings
from vllm_ds4_overlay.policy import toolchain
from vllm_ds4_overlay.policy.finding import Finding, Status
from vllm_ds4_overlay.policy.planned import CHECKED_FORMATS
from vllm_ds4_overlay.policy.request import has_fp8_dense_layers

_ROOT = Path("/")
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


@dataclass(frozen=True)
class Host:
    """This host, as a server started from the profile would find it."""

    launch: Launch | None
    env: Mapping[str, str]
    gpus: Sequence[Gpu]  # those that would be used
    no_gpus: str  # why there are none
    beside_server: bool = False  # a server that this launch is to replace holds memory

    @classmethod
    def of(cls, launch: Launch | None) -> "Host":
        env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ}
        if launch:
            env = process_environment(launch.here)
        if Variable.SIM.text(env):
            return cls(launch, env, (), "they are simulated")
        try:
            gpus = visible_gpus(env)[: launch.deployment.cluster.gpus_per_node if launch else None]
        except Ds4Error as error:
            return cls(launch, env, (), str(error))
        listed = env.get("CUDA_VISIBLE_DEVICES")
        why = f"CUDA_VISIBLE_DEVICES={listed} selects none"
        return cls(launch, env, gpus, "nvidia-smi lists none" if listed is None else why)

    @property
    def deployment(self) -> Deployment | None:
        return self.launch.deployment if self.launch else None

    @property
    def simulated(self) -> bool:
        return bool(Variable.SIM.text(self.env))


def quick_checks(host: Host) -> Iterator[Finding]:
    """The checks that `serve` runs first. They take about a second, and touch no GPU."""
    deployment, env, versions = host.deployment, host.env, software.installed()
    cuda = software.cuda_major(versions)
    yield from software.check_versions(versions)
    if deployment is None:
        yield from software.check_path()
    yield software.check_plugin(env)
    yield software.check_wheels(versions, cuda)
    yield from _gpus(host, cuda)
    yield from _host_memory(host)
    yield from _toolchain(host)
    yield network.check_shared_memory(Path("/dev/shm"))
    if deployment is None:
        yield network.check_port(Settings().host, Settings().port, "PORT", Status.WARN)
        yield from network.check_rdma(env, 1, _ROOT)
        return
    s, cluster = deployment.here, deployment.cluster
    if s.node_rank == 0:
        yield network.check_port(s.host, s.port, "PORT")
    if s.node_rank == 0 and cluster.nodes > 1:
        yield network.check_port("127.0.0.1", s.master_port, "MASTER_PORT")
    yield from network.check_interfaces(env, cluster.addresses[s.node_rank])
    yield from network.check_rdma(env, 1 if host.simulated else cluster.nodes, _ROOT)
    yield from _checkpoint(deployment)


def slow_checks(host: Host, seconds: float) -> Iterator[Finding]:
    """The checks of hooks, wiring and collectives. `seconds` limits each child process."""
    env, names = host.env, [gpu.index for gpu in host.gpus]
    yield software.check_hooks(env, bool(names), seconds)
    if len(names) > 1:
        try:
            table = nvidia_smi("topo", "-m")
        except Ds4Error:
            table = ""
        yield topology.check_topology(table, names)
        yield topology.check_acs([gpu.bus for gpu in host.gpus], _ROOT)
        yield topology.check_iommu([gpu.bus for gpu in host.gpus], _ROOT)
    kind, stock = ("cpu", "gloo") if host.simulated else ("cuda", "NCCL")
    if host.simulated and host.deployment:
        names = [f"cpu{rank}" for rank in range(host.deployment.cluster.gpus_per_node)]
    if len(names) < 2:
        text = "topology, ACS, IOMMU, P2P and collectives are checked between two GPUs or more"
        yield Finding("links", Status.SKIP, text)
        return
    objection = p2p_objection(env, [gpu.name for gpu in host.gpus])
    probe = links.child_probe(kind, len(names), env, seconds)
    for finding in links.check_links(probe, names, stock, bool(objection)):
        skipped = objection and finding.check == "p2p"
        yield replace(finding, text=f"no peer copy is tried: {objection}") if skipped else finding


def _gpus(host: Host, cuda: int | None) -> Iterator[Finding]:
    if host.simulated:
        yield Finding("gpus", Status.SKIP, host.no_gpus)
    elif host.gpus:
        yield from cards.check_gpus(host.gpus, cuda)
        if host.deployment:
            yield from cards.check_suitability(host.deployment, host.gpus)
        else:
            yield from cards.check_alike(host.gpus)
    else:
        # A container may have its GPUs and no nvidia-smi, and MIG slices are not in its list.
        unlisted = any(Path(device).exists() for device in _DEVICE_FILES)
        status = Status.FAIL if host.deployment and not unlisted else Status.WARN
        fix = "install NVIDIA's driver, or in Docker add --gpus all; `vllm-ds4 demo` needs no GPU"
        yield Finding("gpus", status, f"none found: {host.no_gpus}", fix)


def _host_memory(host: Host) -> list[Finding]:
    if host.deployment is None or host.simulated:
        return []
    available = total_memory() if host.beside_server else available_memory()
    enough = Finding("host memory", Status.OK, f"{format_bytes(available)} is available")
    return list(cards.check_host_memory(host.deployment, available)) or [enough]


def _toolchain(host: Host) -> Iterator[Finding]:
    if host.simulated:
        return
    deployment, env = host.deployment, host.env
    options = host.launch.here.options if host.launch else {}
    fp8 = not (deployment and deployment.config) or has_fp8_dense_layers(deployment.config)
    problems = toolchain.gpu_problems(env, host.gpus, options, fp8)
    status = Status.FAIL if host.gpus or deployment else Status.WARN  # the demo needs none of it
    yield from (replace(one, status=status) for one in problems)
    if not any(one.check == "nvcc" for one in problems):
        yield Finding("nvcc", Status.OK, f"vLLM will compile with {toolchain.find_nvcc(env)}")


def _checkpoint(deployment: Deployment) -> Iterator[Finding]:
    name, options = deployment.checkpoint(deployment.here.node_rank), deployment.options
    cache = options.get("--download-dir") or hub_cache(deployment.profile)
    try:
        folder = find_folder(name, deployment.here.revision, cache)
    except BadInputError as error:
        if isinstance(error.__cause__, PermissionError):
            yield Finding("checkpoint", Status.FAIL, str(error), "let this user read it")
        elif name.startswith(("/", ".")):
            yield Finding("checkpoint", Status.FAIL, str(error), "set MODEL to its folder")
        else:
            text = f"{redact(name)} is not here; vLLM will download it"
            yield Finding("checkpoint", Status.SKIP, text)
        return
    if (load_format := str(options.get("--load-format", "auto")).lower()) not in CHECKED_FORMATS:
        text = f"--load-format {load_format} does not read the checkpoint's weights as released"
        yield Finding("checkpoint", Status.SKIP, text)
        return
    tokenizer = not deployment.has_flag("--tokenizer", "--skip-tokenizer-init")
    model, draft = deployment.model, deployment.own_draft
    found = inspect(folder, model, with_draft=draft is not None, with_tokenizer=tokenizer)
    planned = model is not None and model.needs_plan(model.config, deployment.parallel)
    if problems := found.verdict(planned, draft if model else None, FIX_BY_MODE):
        status = Status.FAIL if Path(name).exists() else Status.WARN  # vLLM resumes a download
        fix = "`vllm-ds4 verify` lists all that is wrong"
        yield Finding("checkpoint", status, problems[0], fix)
    elif model is None or found.unplanned:
        yield Finding("checkpoint", Status.OK, f"its {found.files} files are whole")
    else:
        yield Finding("checkpoint", Status.OK, f"all {found.tensors:,} tensors are as planned")
