"""A launch: the command and the environment of every node."""

import ipaddress
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_ds4_overlay.launch import flags
from vllm_ds4_overlay.launch.entries import is_secret
from vllm_ds4_overlay.launch.profile import Profile
from vllm_ds4_overlay.launch.shape import blame, read_cluster, read_drafting
from vllm_ds4_overlay.plan.geometry import Draft


@dataclass(frozen=True)
class Node:
    host: str | None  # the ssh destination; None for the head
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
    entries, others = flags.as_entries(
        flags.read_flags([*profile.settings().extra_args, *extra_flags])
    )
    profile = profile.overridden(entries)
    cluster, drafting, head = read_cluster(profile), read_drafting(profile), profile.settings(0)
    if head.model is None and "DS4_SIM" in profile.passed(0):
        raise blame(profile, "set MODEL=DIR, made by `vllm-ds4 tiny DIR`")
    api_key = head.api_key or os.environ.get("VLLM_API_KEY") or None
    nodes = []
    for n, address in enumerate(cluster.addresses):
        s = profile.settings(n)
        options: dict[str, Any] = {"--tensor-parallel-size": cluster.tp}
        for name in ("served_model_name", "max_model_len", "max_num_seqs", "max_batched", "pp"):
            options[flags.FLAG_OF_FIELD[name]] = getattr(s, name)
        options |= {
            "--kv-cache-dtype": "fp8",
            "--block-size": 256,
            "--enable-prompt-tokens-details": True,
            "--enable-auto-tool-choice": True,
            "--tokenizer-mode": "deepseek_v4",
            "--tool-call-parser": "deepseek_v4",
            "--reasoning-parser": "deepseek_v4",
        }
        if drafting.tokens:
            options["--speculative-config"] = {
                "method": drafting.kind or Draft.DSPARK,
                "num_speculative_tokens": drafting.tokens,
            }
        if cluster.nodes > 1:
            options |= {
                "--nnodes": cluster.nodes,
                "--node-rank": n,
                "--master-addr": cluster.addresses[0],
                "--master-port": s.master_port,
            }
        options |= {"--headless": True} if n else {"--host": s.host, "--port": s.port}
        passed = profile.passed(n) | ({"VLLM_HOST_IP": address} if address else {})
        if api_key and not n:
            passed["VLLM_API_KEY"] = api_key
        argv = (
            "vllm",
            "serve",
            s.model or "deepseek-ai/DeepSeek-V4-Flash",
            *flags.command_line(options, others),
        )
        nodes.append(
            Node(
                (s.ssh or address) if n else None,
                address,
                argv,
                {k: v for k, v in passed.items() if not is_secret(k)},
                {k: v for k, v in passed.items() if is_secret(k)},
            )
        )
    host = "127.0.0.1" if head.host == str(ipaddress.IPv4Address(0)) else head.host
    return Launch(
        profile.name,
        tuple(nodes),
        f"http://{host}:{head.port}",
        head.served_model_name or nodes[0].argv[2],
        head.max_model_len,
        cluster.world_size,
        api_key,
    )
