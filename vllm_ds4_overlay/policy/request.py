"""A launch's options, in the one form that a profile and a plain `vllm serve` are checked in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.sharding.plan import Parallelism
from vllm_ds4_overlay.sharding.storage import MXFP8_BLOCK

if TYPE_CHECKING:
    from vllm_ds4_overlay.models.base import Architecture


@dataclass(frozen=True)
class LaunchRequest:
    """What a launch asks of vLLM. A field that is named after a flag holds that flag's value."""

    config: Mapping[str, Any]  # the checkpoint's own, with --hf-overrides applied
    parallel: Parallelism
    env: Mapping[str, str] = field(repr=False)
    draft: Draft | None = None  # one that this same checkpoint must hold
    nvidia: bool = True  # or simulated; other makers' GPUs have other kernels
    chip: Capability | None = None  # where it is known
    pipeline_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    dtype: str = "auto"
    block_size: int | None = None
    kv_cache_dtype: str = "auto"
    attention_backend: str | None = None
    indexer_kv_dtype: str = "auto"  # in --attention-config
    linear_backend: str = "auto"  # for this checkpoint's dense layers
    moe_backend: str = "auto"
    draft_moe_backend: str | None = None
    all2all_backend: str = "auto"
    load_format: str = "auto"
    enable_lora: bool = False
    batch_sharded_sampling: bool = False
    weight_transfer: bool = False

    @property
    def moe_backends(self) -> tuple[str, ...]:
        """The target's, then the draft's, which is the same unless the draft names its own."""
        drafts = [self.draft_moe_backend or self.moe_backend] if self.draft else []
        return (self.moe_backend, *drafts)

    @property
    def fp8_dense_layers(self) -> bool:
        return has_fp8_dense_layers(self.config)

    def check_plannable(self, architecture: "Architecture") -> None:
        """Raises `NoPlanError` for what this architecture's plan is not verified with."""
        for backend in self.moe_backends:
            architecture.check_planned_hardware(
                self.parallel, self.pipeline_parallel_size, self.chip, backend
            )
        architecture.check_planned_options(self)


def dense_format(config: Mapping[str, object]) -> str:
    """The key in vLLM's `linear_backend_per_quant` that decides for these dense layers."""
    return "fp8_block_w8a8" if has_fp8_dense_layers(config) else "mxfp8"


def has_fp8_dense_layers(config: Mapping[str, object]) -> bool:
    """Of the kind that runs on DeepGEMM."""
    quantization = config.get("quantization_config")
    block = quantization.get("weight_block_size") if isinstance(quantization, dict) else None
    return bool(block) and block != [MXFP8_BLOCK] * 2
