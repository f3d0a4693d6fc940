"""What is allowed in a profile, but probably not meant."""

import os
from collections.abc import Iterator

from vllm_ds4_overlay.launch.memory import misfit
from vllm_ds4_overlay.launch.serving import Serving


def launch_warnings(serving: Serving) -> Iterator[str]:
    s = serving.here
    wanted = (s.max_num_seqs or 0) * (serving.draft_tokens + 1)
    if s.graph and s.graph < wanted and s.cudagraph_mode != "NONE":
        yield (
            f"GRAPH={s.graph} is below {wanted}, which is {s.max_num_seqs} sequences x "
            f"({serving.draft_tokens} draft tokens + 1): above "
            f"{s.graph // (serving.draft_tokens + 1)} sequences, decoding runs without CUDA graphs"
        )
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if s.gpus and inherited and inherited.replace(" ", "") != ",".join(s.gpus):
        yield f"GPUS={','.join(s.gpus)} replaces the environment's CUDA_VISIBLE_DEVICES={inherited}"
    if s.gpus and len(s.gpus) > serving.cluster.gpus_per_node:
        yield f"only the first {serving.cluster.gpus_per_node} of GPUS will be used"
    if serving.unplanned:
        yield f"this checkpoint could not be checked: {serving.unplanned}"
    if (s.card_memory or s.kv_cache_memory) and (fault := misfit(serving, s.card_memory or ())):
        yield fault
    if any(name == "NCCL_IB_GID_INDEX" for _, name in serving.profile.entries):
        yield "NCCL_IB_GID_INDEX is pinned, but it moves when a link or a host restarts; drop it"
