"""A profile's commands and model, moved onto this host's loopback and the null GPU.

Only what names a host, a device, a secret or the weights is changed.
"""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.checkpoint.source import CONFIG, offline_config
from vllm_ds4_overlay.checkpoint.tiny import write_tokenizer
from vllm_ds4_overlay.hardware.cards import Card, dotted
from vllm_ds4_overlay.lab.local_server import VLLM, free_port
from vllm_ds4_overlay.lab.rehearsal import PLUGIN
from vllm_ds4_overlay.lab.rehearsal.null_gpu import null_gpu_environment
from vllm_ds4_overlay.launch.command import Node, launch_of, process_environment, read_deployment
from vllm_ds4_overlay.launch.deployment import Deployment, hub_cache
from vllm_ds4_overlay.launch.entries import Entry, Layer
from vllm_ds4_overlay.launch.flags import command_line

VOCABULARY = 640  # of the tokenizer; the model keeps its own
_REPLACED_KEYS = ("model", "revision", "gpus", "numa_nodes", "address", "master_addr", "api_key")
_DROPPED_FLAGS = re.compile(
    r"--(ssl-|uds|numa-|tokenizer$|tokenizer-revision|served-model-name|load-format"
    r"|model-loader-extra-config|safetensors-|root-path)"
)
_DROPPED_VARIABLES = re.compile(r"CUDA_VISIBLE_DEVICES|VLLM_API_KEY|\w+_SOCKET_IFNAME")


def write_stand_in(folder: Path, deployment: Deployment, layers: int | None) -> None:
    """Writes the folder to serve: the real config, a small tokenizer and no weights."""
    name = deployment.checkpoint(deployment.here.node_rank)
    config = offline_config(name, deployment.here.revision, hub_cache(deployment.profile))
    if config is None:
        raise BadInputError(
            f"the {CONFIG} of {name} is not on this host, and a rehearsal downloads nothing. "
            "Set MODEL to a folder that holds it, or to a built-in name such as flash-0731"
        )
    if layers is not None:
        config = deployment.architecture.MINIATURE.cut_to(config, layers)
    config = deployment.architecture.MINIATURE.with_tokenizer(config, VOCABULARY)
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config))
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        shutil.copy(Path(name, "hf_quant_config.json"), folder)
    write_tokenizer(folder, VOCABULARY, deployment.architecture.MINIATURE.reserved_tokens)


def on_this_host(deployment: Deployment, card: Card, folder: Path) -> Deployment:
    profile, cluster = deployment.profile, deployment.cluster
    keys = {
        "MODEL": folder,
        "SERVED_MODEL_NAME": "rehearsal",
        "TP": cluster.tp,
        "NNODES": cluster.nodes,
        "NODE_RANK": 0,
        "HEADLESS": "",
        "HOST": "127.0.0.1",
        "PORT": free_port(),
        "MASTER_PORT": free_port(),
        "NODE0_ADDRESS": "127.0.0.1",
        "NUMA_BIND": 0,
        "CARD_CHIP": dotted(card.capability),
        "EXTRA_ARGS": "",
    }
    if not deployment.here.card_memory:  # or a pipeline would be split for this host's own GPUs
        keys["CARD_MEMORY"] = card.memory_bytes
    replaced = {*_REPLACED_KEYS, *(key.lower() for key in keys)}
    kept = {slot: entry for slot, entry in profile.entries.items() if slot[1] not in replaced}
    entries = [Entry(key, str(value), "rehearsal", Layer.FLAGS) for key, value in keys.items()]
    flags = command_line(
        {n: v for n, v in deployment.options.items() if not _DROPPED_FLAGS.match(n)}
    )
    moved = replace(profile, entries=kept).overridden(entries)
    return read_deployment(moved, [*flags, "--load-format", "dummy"])


def commands(deployment: Deployment, card: Card) -> list[Node]:
    """One for each node, the head first. Its `env` is the whole environment."""
    found = []
    for number, node in enumerate(launch_of(deployment, on_these_gpus=False).nodes):
        env = process_environment(node)
        env = {name: value for name, value in env.items() if not _DROPPED_VARIABLES.fullmatch(name)}
        env |= null_gpu_environment(card, deployment.cluster.gpus_per_node, env)
        env[Variable.NULL_GPU_NODE] = str(number)
        if "VLLM_PLUGINS" in env:
            env["VLLM_PLUGINS"] += f",{PLUGIN}"
        found.append(replace(node, argv=(*VLLM, *node.argv[1:]), env=env, secrets={}))
    return found
