"""Which checks are run, and in what order. Findings come as they are made."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_ds4_overlay.checkpoint.inspection import inspect
from vllm_ds4_overlay.checkpoint.source import find_folder
from vllm_ds4_overlay.doctor import cards, links, network, software, topology
from vllm_ds4_overlay.drafts import FIX_BY_MODE, wrong_draft
from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.hardware.gpus import Gpu, nvidia_smi, visible_gpus
from vllm_ds4_overlay.hardware.p2p import p2p_objection
from vllm_ds4_overlay.launch import toolchain
from vllm_ds4_overlay.launch.command import Launch, process_environment
from vllm_ds4_overlay.launch.finding import Finding, Status
from vllm_ds4_overlay.launch.host_memory import available_memory, total_memory
from vllm_ds4_overlay.launch.keys import Settings
from vllm_ds4_overlay.launch.refusals import CHECKED_FORMATS
from vllm_ds4_overlay.launch.secrets import redact
from vllm_ds4_overlay.launch.serving import Serving, hub_cache
from vllm_ds4_overlay.models.request import has_fp8_dense_layers
from vllm_ds4_overlay.units import format_bytes
from vllm_ds4_overlay.variables import Variable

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
            gpus = visible_gpus(env)[: launch.serving.cluster.gpus_per_node if launch else None]
        except Ds4Error as error:
            return cls(launch, env, (), str(error))
        listed = env.get("CUDA_VISIBLE_DEVICES")
        why = f"CUDA_VISIBLE_DEVICES={listed} selects none"
        return cls(launch, env, gpus, "nvidia-smi lists none" if listed is None else why)

    @property
    def serving(self) -> Serving | None:
        return self.launch.serving if self.launch else None

    @property
    def simulated(self) -> bool:
        return bool(Variable.SIM.text(self.env))


def quick_checks(host: Host) -> Iterator[Finding]:
    """The checks that `serve` runs first. They take about a second, and touch no GPU."""
    serving, env, versions = host.serving, host.env, software.installed()
    cuda = software.cuda_major(versions)
    yield from software.check_versions(versions)
    if serving is None:
        yield from software.check_path()
    yield software.check_plugin(env)
    yield software.check_wheels(versions, cuda)
    yield from _gpus(host, cuda)
    yield from _host_memory(host)
    yield from _toolchain(host)
    yield network.check_shared_memory(Path("/dev/shm"))
    if serving is None:
        yield network.check_port(Settings().host, Settings().port, "PORT", Status.WARN)
        yield from network.check_rdma(env, 1, _ROOT)
        return
    s, cluster = serving.here, serving.cluster
    if s.node_rank == 0:
        yield network.check_port(s.host, s.port, "PORT")
    if s.node_rank == 0 and cluster.nodes > 1:
        yield network.check_port("127.0.0.1", s.master_port, "MASTER_PORT")
    yield from network.check_interfaces(env, cluster.addresses[s.node_rank])
    yield from network.check_rdma(env, 1 if host.simulated else cluster.nodes, _ROOT)
    yield from _checkpoint(serving)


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
    if host.simulated and host.serving:
        names = [f"cpu{rank}" for rank in range(host.serving.cluster.gpus_per_node)]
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
        if host.serving:
            yield from cards.check_suitability(host.serving, host.gpus)
    else:
        # A container may have its GPUs and no nvidia-smi, and MIG slices are not in its list.
        unlisted = any(Path(device).exists() for device in _DEVICE_FILES)
        status = Status.FAIL if host.serving and not unlisted else Status.WARN
        fix = "install NVIDIA's driver, or in Docker add --gpus all; `vllm-ds4 demo` needs no GPU"
        yield Finding("gpus", status, f"none found: {host.no_gpus}", fix)


def _host_memory(host: Host) -> list[Finding]:
    if host.serving is None or host.simulated:
        return []
    available = total_memory() if host.beside_server else available_memory()
    enough = Finding("host memory", Status.OK, f"{format_bytes(available)} is available")
    return list(cards.check_host_memory(host.serving, available)) or [enough]


def _toolchain(host: Host) -> Iterator[Finding]:
    if host.simulated:
        return
    serving, env = host.serving, host.env
    options = host.launch.here.options if host.launch else {}
    fp8 = not (serving and serving.config) or has_fp8_dense_layers(serving.config)
    problems = toolchain.gpu_problems(env, host.gpus, options, fp8)
    status = Status.FAIL if host.gpus or serving else Status.WARN  # the demo needs none of it
    yield from (replace(one, status=status) for one in problems)
    if not any(one.check == "nvcc" for one in problems):
        yield Finding("nvcc", Status.OK, f"vLLM will compile with {toolchain.find_nvcc(env)}")


def _checkpoint(serving: Serving) -> Iterator[Finding]:
    name, options = serving.checkpoint(serving.here.node_rank), serving.options
    cache = options.get("--download-dir") or hub_cache(serving.profile)
    try:
        folder = find_folder(name, serving.here.revision, cache)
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
    tokenizer = not serving.has_flag("--tokenizer", "--skip-tokenizer-init")
    model, draft = serving.model, serving.own_draft
    found = inspect(folder, model, with_draft=draft is not None, with_tokenizer=tokenizer)
    problems = found.problems_for(
        model is not None and model.needs_plan(model.config, serving.parallel)
    )
    fault = wrong_draft(draft, found.draft, FIX_BY_MODE)
    if fault and model and not (problems or found.unplanned):
        problems.append(f"it {fault}")
    if problems:
        status = Status.FAIL if Path(name).exists() else Status.WARN  # vLLM resumes a download
        fix = "`vllm-ds4 verify` lists all that is wrong"
        yield Finding("checkpoint", status, problems[0], fix)
    elif model is None or found.unplanned:
        yield Finding("checkpoint", Status.OK, f"its {found.files} files are whole")
    else:
        yield Finding("checkpoint", Status.OK, f"all {found.tensors:,} tensors are as planned")
