"""What is allowed in a profile, but probably not meant."""

import os
from collections.abc import Iterator

from vllm_ds4_overlay.launch.memory import misfit
from vllm_ds4_overlay.launch.serving import Serving
from vllm_ds4_overlay.launch.values import is_loopback

# Variables that only say where a node keeps things may differ between nodes.
_LOCAL_ENDINGS = ("_DIR", "_PATH", "_ROOT", "_LEVEL", "_P2P", "_KEY", "_HOST_IP")


def launch_warnings(serving: Serving, has_api_key: bool) -> Iterator[str]:
    s = serving.here
    wanted = (s.max_num_seqs or 0) * (serving.draft_tokens + 1)
    if s.graph and s.graph < wanted and s.cudagraph_mode != "NONE":
        yield (
            f"GRAPH={s.graph} is below {wanted}, which is {s.max_num_seqs} sequences x "
            f"({serving.draft_tokens} draft tokens + 1): above "
            f"{s.graph // (serving.draft_tokens + 1)} sequences, decoding runs without CUDA graphs"
        )
    if not has_api_key and not is_loopback(s.host):
        yield f"the API listens on {s.host} and asks for no key; set API_KEY"
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if s.gpus and inherited and inherited.replace(" ", "") != ",".join(s.gpus):
        yield f"GPUS={','.join(s.gpus)} replaces the environment's CUDA_VISIBLE_DEVICES={inherited}"
    if s.gpus and len(s.gpus) > serving.cluster.gpus_per_node:
        yield f"only the first {serving.cluster.gpus_per_node} of GPUS will be used"
    if serving.unplanned:
        yield f"this checkpoint could not be checked: {serving.unplanned}"
    if (s.card_memory or s.kv_cache_memory) and (fault := misfit(serving, s.card_memory or ())):
        yield fault
    yield from _across_nodes(serving)


def must_match(variable: str) -> bool:
    """On all nodes."""
    return variable.startswith(("VLLM_", "DS4_")) and not variable.endswith(_LOCAL_ENDINGS)


def _across_nodes(serving: Serving) -> Iterator[str]:
    passed = [serving.profile.passed(node) for node in range(serving.cluster.nodes)]
    for name in sorted(set().union(*passed)):
        if name == "NCCL_IB_GID_INDEX":
            yield f"{name} is pinned, but the index moves when a link or a host restarts; drop it"
        differs = len({variables.get(name) for variables in passed}) > 1
        if differs and must_match(name):
            yield f"{name} differs between nodes, which can make them wait for each other for ever"
