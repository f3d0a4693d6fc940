"""A launch as text for a shell, and as JSON. Secrets appear by name alone."""

import hashlib
import shlex
from typing import Any

from vllm_ds4_overlay.base.secrets import withhold
from vllm_ds4_overlay.launch.agreement import shared_variables
from vllm_ds4_overlay.launch.command import Launch, Node, process_environment
from vllm_ds4_overlay.launch.flags import command_line

_BREAK = " \\\n"


def as_shell(launch: Launch) -> str:
    blocks = []
    for number, node in enumerate(launch.nodes):
        where = f", on {node.host}" if node.host else ""
        comments = [f"# Node {number}{where}"] if len(launch.nodes) > 1 else []
        if node.secrets:
            comments.append(f"# Export first, as secrets are not shown: {', '.join(node.secrets)}")
        blocks.append("\n".join([*comments, _command(node)]))
    return "\n\n".join(blocks)


def as_document(launch: Launch) -> dict[str, Any]:
    nodes = [
        {
            "host": node.host,
            "address": node.address,
            "argv": node.argv,
            "env": node.env,
            "secrets": list(node.secrets),
        }
        for node in launch.nodes
    ]
    return {"profile": launch.name, "url": launch.url, "nodes": nodes, "warnings": launch.warnings}


def fingerprint(launch: Launch) -> str:
    """A digest of what all nodes must share, for people who start each node by hand."""
    deployment, s, cluster = launch.deployment, launch.deployment.here, launch.deployment.cluster
    shared = (
        list(shared_variables(process_environment(launch.here)).items()),
        *(cluster.tp, cluster.nodes, cluster.addresses[0], s.master_port),
        *(deployment.draft, deployment.draft_tokens, deployment.kernels, s.pp, s.dp),
        *(s.revision, s.max_model_len, s.max_num_seqs, s.max_batched, s.kv_cache_memory),
        *(s.graph, s.cudagraph_mode, s.draft_sample_method),
        *(deployment.draft_backend, withhold(command_line(deployment.options))[0]),
    )
    return hashlib.sha256(repr(shared).encode()).hexdigest()[:8]


def _command(node: Node) -> str:
    lines = [f"{name}={shlex.quote(value)}" for name, value in node.env.items()]
    lines.append(shlex.join(node.argv[:3]))
    for word in node.argv[3:]:
        if word.startswith("--"):
            lines.append(" ")
        lines[-1] += f" {shlex.quote(word)}"
    return _BREAK.join(lines)
