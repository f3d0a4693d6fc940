"""The table of what each architecture asks of a launch."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_ds4_overlay.hardware.backends import MoeBackend, attention_on
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.base import Architecture
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4
from vllm_ds4_overlay.models.deepseek_v41.model import DeepseekV41
from vllm_ds4_overlay.policy import deepseek_v4, deepseek_v41
from vllm_ds4_overlay.policy.request import LaunchRequest


@dataclass(frozen=True)
class LaunchRules:
    runs_on: Callable[[Capability], bool]  # whether there is an attention kernel for the chip
    # Refuses the options that its kernels cannot take, where vLLM does not name them itself.
    check_kernels: Callable[[LaunchRequest], None] = lambda request: None
    # Raises `NoPlanError` for what its shard plan is not verified with.
    check_verified: Callable[[LaunchRequest], None] = lambda request: None
    # What vLLM rounds a rank's expert width up to, at a size that divides.
    stock_alignment: Callable[[MoeBackend, Capability], int] = lambda moe, chip: moe.alignment
    plans_dividing_sizes: bool = False  # to remove that padding
    ampere_indexer_dtypes: tuple[str, ...] = ()  # that may be named, besides `auto`


LAUNCH_RULES: dict[Architecture, LaunchRules] = {
    DeepseekV4: LaunchRules(lambda chip: bool(attention_on(chip)), deepseek_v4.check_kernels),
    DeepseekV41: LaunchRules(
        deepseek_v41.runs_on,
        check_verified=deepseek_v41.check_verified,
        stock_alignment=deepseek_v41.stock_alignment,
        plans_dividing_sizes=True,
        ampere_indexer_dtypes=("mxfp4",),
    ),
}
