"""The plan's memory estimate for a launch."""

from dataclasses import replace

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB, format_bytes
from vllm_ds4_overlay.estimate.fit import ERROR_BYTES, Budget, Estimate, GpuMemory, estimate
from vllm_ds4_overlay.estimate.footprint import SHARE_HOST_MEMORY
from vllm_ds4_overlay.hardware.cards import Capability, default_batch
from vllm_ds4_overlay.launch.deployment import Deployment

_UNMODELLED = (
    *("--enable-expert-parallel", "--speculative-config"),
    *("--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes"),
    *("--compilation-config", "--cudagraph-capture-sizes", "--num-gpu-blocks-override"),
    *("--kv-transfer-config", "--kv-offloading-size"),
    *("--cpu-offload-params", "--offload-group-size", "--offload-backend"),
)


def estimate_of(
    deployment: Deployment, cards: tuple[int, ...], chip: Capability | None = None
) -> Estimate | None:
    if (model := deployment.model) is None:
        return None
    s = deployment.shared  # no node's own values: all must reach one partition
    chip = chip or deployment.sharding.chip
    tokens, sequences = default_batch(chip, min(cards, default=0))
    tokens = s.max_batched or tokens
    has_graphs = s.cudagraph_mode != "NONE" and not deployment.has_flag("--enforce-eager")
    budget = Budget(
        cards,
        s.gpu_mem,
        tokens,
        min(s.max_model_len or model.max_position_embeddings, model.max_position_embeddings),
        s.kv_cache_memory,
        reserve=0 if deployment.simulated else None,
        partition=s.pp_layers,
        max_num_seqs=s.max_num_seqs or min(sequences, tokens),
        draft_tokens=deployment.draft_tokens,
        graph_tokens=s.graph if has_graphs else 0,
    )
    try:
        return estimate(model, replace(deployment.sharding, chip=chip), budget)
    except BadInputError as error:
        raise deployment.profile.error(str(error), "tp", "pp", "pp_layers", "card_memory") from None


def estimate_if_modelled(
    deployment: Deployment, cards: tuple[int, ...], chip: Capability | None = None
) -> Estimate | None:
    """The estimate, or None for a launch that uses memory in ways which it does not know."""
    found = None if unmodelled(deployment) else estimate_of(deployment, cards, chip)
    if found is None or found.sharding.chip in SHARE_HOST_MEMORY:  # there, offloading frees nothing
        return found

    def offloaded(gpu: GpuMemory) -> GpuMemory:
        moved = min(gpu.weight_bytes, flag_bytes(deployment, "--cpu-offload-gb"))
        room = None if gpu.room_bytes is None else gpu.room_bytes + moved
        return replace(gpu, weight_bytes=gpu.weight_bytes - moved, room_bytes=room)

    return replace(found, gpus=tuple(map(offloaded, found.gpus)))


def unmodelled(deployment: Deployment) -> list[str]:
    """The launch's settings whose use of the GPUs' memory the estimate does not know."""
    found = [flag for flag in _UNMODELLED if deployment.has_flag(flag)]
    found += ["DP"] * (deployment.here.dp > 1)
    return found + ["Engram tables on the GPU"] * (
        engram_option(deployment, "cpu_offload") is False
    )


def flag_bytes(deployment: Deployment, flag: str) -> int:
    """The size that one of vLLM's flags gives in GiB; 0 without that flag."""
    if not 0 <= (size := float(deployment.options.get(flag, 0))) < GIB:
        raise deployment.profile.error(f"{flag} is a number of GiB, such as 20 or 5.5")
    return int(size * GIB)


def engram_option(deployment: Deployment, name: str) -> object:
    options = deployment.options.get("--engram-config")
    return options.get(name) if isinstance(options, dict) else None


def misfit(
    deployment: Deployment, cards: tuple[int, ...], chip: Capability | None = None
) -> str | None:
    found = estimate_if_modelled(deployment, cards, chip)
    if found is None:
        return None
    if found.kv_short_bytes:
        return (
            f"KV_CACHE_MEMORY is {format_bytes(found.kv_short_bytes)} short of one request of "
            f"{found.limits.max_model_len} tokens; raise it, or lower MAX_BATCHED or MAX_MODEL_LEN"
        )
    if found.fits is False:
        return (
            f"by the estimate, the tightest GPU is {format_bytes(found.short_bytes)} short; "
            "`vllm-ds4 plan` shows what would fit"
        )
    if found.marginal:
        return (
            f"the fit is marginal: the tightest GPU has {format_bytes(found.margin_bytes or 0)} to "
            f"spare, and the estimate may be {format_bytes(ERROR_BYTES)} off"
        )
    return None
