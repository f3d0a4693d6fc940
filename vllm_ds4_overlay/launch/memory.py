"""The plan's memory estimate for a launch."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch.backends import FORCE_A16, planned_backend
from vllm_ds4_overlay.launch.shape import blame
from vllm_ds4_overlay.plan.fit import (
    DEFAULT_GPU_MEM,
    DEFAULT_MAX_BATCHED,
    Budget,
    Estimate,
    estimate,
)
from vllm_ds4_overlay.plan.footprint import Sharding
from vllm_ds4_overlay.plan.layout import Layout
from vllm_ds4_overlay.units import format_bytes

if TYPE_CHECKING:
    from vllm_ds4_overlay.launch.serving import Serving

_UNMODELLED = (
    *("--enable-expert-parallel", "--cpu-offload-gb", "--speculative-config"),
    *("--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes"),
)


def sharding_of(serving: "Serving") -> Sharding:
    a16 = serving.kernels.a16 or serving.variable(FORCE_A16) == "1"
    return Sharding(
        serving.cluster.tp,
        serving.here.pp,
        serving.draft is not None,
        serving.here.layout or Layout.AUTO,
        planned_backend(serving.kernels.moe, a16),
        planned_backend(serving.draft_backend or serving.kernels.moe, a16),
        autotune=not serving.has_flag("--no-enable-flashinfer-autotune"),
    )


def estimate_of(serving: "Serving", cards: tuple[int, ...]) -> Estimate | None:
    if (model := serving.model) is None:
        return None
    s = serving.profile.settings()  # no node's own values: all must reach one partition
    length = min(s.max_model_len or model.positions, model.positions)
    batched = s.max_batched or DEFAULT_MAX_BATCHED
    budget = Budget(cards, s.gpu_mem or DEFAULT_GPU_MEM, batched, length, s.kv_cache_memory)
    budget = replace(budget, partition=s.pp_layers, reserve=0 if serving.simulated else None)
    try:
        return estimate(model, serving.sharding, budget)
    except BadInputError as error:
        raise blame(serving.profile, str(error), "tp", "pp", "pp_layers", "card_memory") from None


def misfit(serving: "Serving", cards: tuple[int, ...]) -> str | None:
    found = estimate_if_modelled(serving, cards)
    if found is None or found.fits is not False:
        return None
    if found.kv_short_bytes:
        return (
            f"KV_CACHE_MEMORY is {format_bytes(found.kv_short_bytes)} short of one request of "
            f"{found.max_model_len} tokens; raise it, or lower MAX_BATCHED or MAX_MODEL_LEN"
        )
    return (
        f"by the estimate, the tightest GPU is {format_bytes(found.short_bytes)} short; "
        "`vllm-ds4 plan` shows what would fit"
    )


def estimate_if_modelled(serving: "Serving", cards: tuple[int, ...]) -> Estimate | None:
    """None for a launch that uses memory in ways which the estimate does not know."""
    return (
        None if serving.here.dp > 1 or serving.has_flag(*_UNMODELLED) else serving.estimate(cards)
    )
