"""A launch: the command and the environment of every node."""

import os
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.secrets import is_secret, redact, withhold
from vllm_ds4_overlay.base.values import format_url, is_loopback
from vllm_ds4_overlay.base.variables import unknown_variables
from vllm_ds4_overlay.hardware.gpus import check_serve_together
from vllm_ds4_overlay.launch.agreement import shared_variables
from vllm_ds4_overlay.launch.checks import check_deployment
from vllm_ds4_overlay.launch.deployment import Deployment, resolve
from vllm_ds4_overlay.launch.environment import server_entries
from vllm_ds4_overlay.launch.flags import Options, command_line, merged, read_options
from vllm_ds4_overlay.launch.options import layers_by_stage, node_environment, node_options
from vllm_ds4_overlay.launch.profile import Profile
from vllm_ds4_overlay.launch.user_flags import apply_flags
from vllm_ds4_overlay.launch.vllm_options import table
from vllm_ds4_overlay.launch.warnings import launch_warnings
from vllm_ds4_overlay.policy.key_guard import KEY_GUARD, refuse_key_with

_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Node:
    host: str | None  # the ssh destination; None for the head, and for a worker with no address
    address: str | None  # on the fabric
    argv: tuple[str, ...]
    env: Mapping[str, str]  # only what the profile adds
    secrets: Mapping[str, str] = field(repr=False)
    options: Options = field(repr=False, compare=False)  # the flags of `argv`, secrets included


@dataclass(frozen=True)
class Launch:
    deployment: Deployment = field(repr=False, compare=False)
    name: str
    nodes: tuple[Node, ...]  # the head first
    url: str  # as reached from the head, without /v1
    model: str  # as the API names it
    max_model_len: int | None
    api_key: str | None = field(default=None, repr=False)
    warnings: tuple[str, ...] = ()

    @property
    def here(self) -> Node:
        return self.nodes[self.deployment.here.node_rank]

    @property
    def secrets(self) -> list[str]:
        return [secret for node in self.nodes for secret in node.secrets.values()]


def read_deployment(profile: Profile, extra_flags: Sequence[str] = ()) -> Deployment:
    deployment = resolve(*apply_flags(profile.overridden(server_entries()), extra_flags))
    check_deployment(deployment)
    return deployment


def launch_of(deployment: Deployment, *, on_these_gpus: bool = True) -> Launch:
    """`on_these_gpus` is False for a caller that starts nothing on this host's GPUs."""
    if on_these_gpus and (deployment.config is None or deployment.known_architecture):
        check_serve_together(deployment.local_gpus)
    head = deployment.cluster.settings[0]
    api_key = head.api_key or os.environ.get("VLLM_API_KEY") or None
    stages = layers_by_stage(deployment)
    nodes = tuple(_node(deployment, n, stages, api_key) for n in range(deployment.cluster.nodes))
    _check_exposure(deployment, api_key is not None)
    _check_variables(deployment.profile, nodes)
    names = deployment.options.get("--served-model-name") or head.served_model_name
    here = process_environment(nodes[deployment.here.node_rank])
    if on_these_gpus and deployment.known_architecture:
        unknown_variables(here)  # refuses one of ours that is misspelt, as the start would
    scheme = "https" if deployment.has_flag("--ssl-certfile") else "http"
    return Launch(
        deployment=deployment,
        name=deployment.profile.name,
        nodes=nodes,
        url=format_url(scheme, _REACHED_AT.get(head.host, head.host), head.port),
        model=names[0] if names else redact(deployment.checkpoint(0)),
        max_model_len=None if deployment.has_flag("--max-model-len") else head.max_model_len,
        api_key=api_key,
        warnings=tuple(map(redact, launch_warnings(deployment, here))),
    )


def _check_exposure(deployment: Deployment, has_key: bool) -> None:
    head = deployment.cluster.settings[0]
    if not (has_key or is_loopback(head.host) or head.allow_no_key):
        fault = (
            f"anyone who can reach {head.host} could use the API, as API_KEY is empty or not set. "
            "Set it, or set ALLOW_NO_KEY=1 if that is meant"
        )
        raise deployment.profile.error(fault, "host")
    frontends = [flag for flag in ("--grpc", "--grpc-port") if deployment.has_flag(flag)]
    if deployment.env.get(rust := "VLLM_USE_RUST_FRONTEND") == "1":
        frontends.append(f"{rust}=1")
    if has_key and frontends:
        refuse_key_with(frontends[0])


def _check_variables(profile: Profile, nodes: Sequence[Node]) -> None:
    environments = [process_environment(node) for node in nodes]
    for environment in environments:
        removed = [name for name in table().removed if name in environment]
        if environment.get(runner := "VLLM_USE_V2_MODEL_RUNNER", "1") != "1":
            removed.append(runner)
        if removed:
            raise profile.error(f"vLLM has removed {removed[0]}, and stops; unset it", removed[0])
    shared = list(map(shared_variables, environments))
    for name in sorted(set().union(*shared)):
        if len({variables.get(name) for variables in shared}) > 1:
            own = map(str, profile.entries_of(name))
            raise BadInputError(
                f"{', '.join(own) or profile.name}: {name} must be the same on every node, or "
                f"they wait for each other for ever; write {name} alone"
            )


def _node(deployment: Deployment, node: int, stages: Sequence[int], api_key: str | None) -> Node:
    address = deployment.cluster.addresses[node]
    environment = node_environment(deployment, node, stages)
    secrets = {name: value for name, value in environment.items() if is_secret(name, value)}
    options = node_options(deployment, node)
    if api_key and not node:  # the plugin adds this guard by itself only for DeepSeek V4
        options = merged(read_options(["--middleware", KEY_GUARD]), options)
    words, withheld = withhold([deployment.checkpoint(node), *command_line(options)])
    return Node(
        host=(deployment.cluster.settings[node].ssh or address) if node else None,
        address=address,
        argv=("vllm", "serve", *words),
        env={name: value for name, value in environment.items() if name not in secrets},
        secrets=secrets | withheld | ({"VLLM_API_KEY": api_key} if api_key and not node else {}),
        options=options,
    )


def process_environment(node: Node, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The whole environment of a node's server."""
    return inheritable(inherited) | dict(node.env) | dict(node.secrets)


def inheritable(inherited: Mapping[str, str]) -> dict[str, str]:
    """What a server takes from the environment of whoever starts it.

    In a profile VLLM_PORT is the API's port, but vLLM would take it for its own sockets. NCCL
    reads an empty variable as 0, which for a GID index is a real choice and the wrong one.
    FlashInfer looks for ninja on PATH, which lacks it in a virtual environment that is not active.
    """
    kept = {
        name: value
        for name, value in inherited.items()
        if name != "VLLM_PORT" and (value or not name.startswith("NCCL_"))
    }
    if "PATH" in kept and not shutil.which("ninja", path=kept["PATH"]):
        kept["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    return kept
