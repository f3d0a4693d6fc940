"""A launch: the command and the environment of every node."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch.agreement import must_match
from vllm_ds4_overlay.launch.flags import as_entries, command_line, read_flags
from vllm_ds4_overlay.launch.options import node_environment, node_options
from vllm_ds4_overlay.launch.profile import Profile
from vllm_ds4_overlay.launch.secrets import is_secret
from vllm_ds4_overlay.launch.serving import Serving, resolve
from vllm_ds4_overlay.launch.shape import blame
from vllm_ds4_overlay.launch.values import is_loopback
from vllm_ds4_overlay.launch.warnings import launch_warnings

_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Node:
    host: str | None  # the ssh destination; None for the head, and for a worker with no address
    address: str | None  # on the fabric
    argv: tuple[str, ...]
    env: Mapping[str, str]  # only what the profile adds
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Launch:
    name: str
    nodes: tuple[Node, ...]  # the head first
    url: str  # as reached from the head, without /v1
    model: str  # as the API names it
    max_model_len: int | None
    world_size: int
    api_key: str | None = field(default=None, repr=False)
    warnings: tuple[str, ...] = ()


def build_launch(profile: Profile, extra_flags: Sequence[str] = ()) -> Launch:
    return launch_of(read_serving(profile, extra_flags))


def read_serving(profile: Profile, extra_flags: Sequence[str] = ()) -> Serving:
    given = [*read_flags(profile.settings().extra_args), *read_flags(extra_flags)]
    entries, others = as_entries(given)
    return resolve(profile.overridden(entries), tuple(others))


def launch_of(serving: Serving) -> Launch:
    head = serving.profile.settings(0)
    api_key = head.api_key or os.environ.get("VLLM_API_KEY") or None
    nodes = tuple(_node(serving, node, api_key) for node in range(serving.cluster.nodes))
    if not (api_key or is_loopback(head.host) or head.allow_no_key):
        fault = (
            f"anyone who can reach {head.host} could use the API, as API_KEY is empty or not set. "
            "Set it, or set ALLOW_NO_KEY=1 if that is meant"
        )
        raise blame(serving.profile, fault, "host")
    _check_agreement(serving.profile, nodes)
    names = [
        flag.values[0]
        for flag in serving.flags
        if flag.name == "--served-model-name" and flag.values
    ]
    scheme = "https" if serving.has_flag("--ssl-certfile") else "http"
    host = _REACHED_AT.get(head.host, head.host)
    return Launch(
        name=serving.profile.name,
        nodes=nodes,
        url=f"{scheme}://{f'[{host}]' if ':' in host else host}:{head.port}",
        model=names[-1] if names else head.served_model_name or serving.checkpoint(0),
        max_model_len=None if serving.has_flag("--max-model-len") else head.max_model_len,
        world_size=serving.cluster.world_size,
        api_key=api_key,
        warnings=tuple(launch_warnings(serving)),
    )


def _check_agreement(profile: Profile, nodes: Sequence[Node]) -> None:
    environments = [process_environment(node) for node in nodes]
    for name in sorted(filter(must_match, set().union(*environments))):
        if len({environment.get(name) for environment in environments}) > 1:
            own = [str(entry) for (n, key), entry in profile.entries.items() if key == name]
            raise BadInputError(
                f"{', '.join(own) or profile.name}: {name} must be the same on every node, or "
                f"they wait for each other for ever; write {name} alone"
            )


def _node(serving: Serving, node: int, api_key: str | None) -> Node:
    address, environment = serving.cluster.addresses[node], node_environment(serving, node)
    secrets = {name: value for name, value in environment.items() if is_secret(name, value)}
    words = command_line(node_options(serving, node), serving.flags)
    return Node(
        host=(serving.profile.settings(node).ssh or address) if node else None,
        address=address,
        argv=("vllm", "serve", serving.checkpoint(node), *words),
        env={name: value for name, value in environment.items() if name not in secrets},
        secrets=secrets | ({"VLLM_API_KEY": api_key} if api_key and not node else {}),
    )


def process_environment(node: Node, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The whole environment of a node's server.

    In a profile VLLM_PORT is the API's port, but vLLM would take it for its own sockets. NCCL
    reads an empty variable as 0, which for a GID index is a real choice and the wrong one.
    """
    kept = {
        name: value
        for name, value in inherited.items()
        if name != "VLLM_PORT" and (value or not name.startswith("NCCL_"))
    }
    return kept | dict(node.env) | dict(node.secrets)
