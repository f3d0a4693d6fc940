"""A launch's options, in the one form that a profile and a plain `vllm serve` are checked in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.sharding.plan import Parallelism
from vllm_ds4_overlay.sharding.storage import MXFP8_BLOCK


def _option(default: object, place: str, read: Any = str, flag: str = "") -> Any:
    """Declares an option by its place in vLLM's config, whose last name is by default its flag."""
    flag = flag or f"--{place.rpartition('.')[2].replace('_', '-')}"
    return field(default=default, metadata={"place": place, "read": read, "flag": flag})


def _dtype(value: object) -> str:
    name = str(value).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def _attention(name: object) -> str | None:
    return None if (upper := str(name).upper()) in ("NONE", "AUTO", "") else upper


def _at(value: Any, path: str) -> Any:
    """Follows a dotted path through JSON or through objects. None if it is not set."""
    for name in path.split("."):
        if isinstance(value, str | int | float | list | None):
            return None
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name)
    return value


@dataclass(frozen=True)
class LaunchRequest:
    """What a launch asks of vLLM, and the table by which flags and vLLM's config are both read."""

    config: Mapping[str, Any]  # the checkpoint's own, with --hf-overrides applied
    parallel: Parallelism
    env: Mapping[str, str] = field(repr=False)
    draft: Draft | None = None  # one that this same checkpoint must hold
    nvidia: bool = True  # or simulated; other makers' GPUs have other kernels
    chip: Capability | None = None  # where it is known
    pipeline_parallel_size: int = _option(1, "parallel_config.pipeline_parallel_size", int)
    decode_context_parallel_size: int = _option(
        1, "parallel_config.decode_context_parallel_size", int
    )
    dtype: str = _option("auto", "model_config.dtype", _dtype)
    kv_cache_dtype: str = _option("auto", "cache_config.cache_dtype", flag="--kv-cache-dtype")
    attention_backend: str | None = _option(
        None, "attention_config.backend.name", _attention, "--attention-backend"
    )
    indexer_kv_dtype: str = _option(
        "auto", "attention_config.indexer_kv_dtype", flag="--attention-config.indexer_kv_dtype"
    )
    linear_backend: str = _option("auto", "kernel_config.linear_backend")  # of its dense layers
    moe_backend: str = _option("auto", "kernel_config.moe_backend")
    draft_moe_backend: str | None = _option(
        None, "speculative_config.moe_backend", flag="--speculative-config.moe_backend"
    )
    load_format: str = _option("auto", "load_config.load_format", lambda name: str(name).lower())
    enable_lora: bool = _option(False, "lora_config", bool, "--enable-lora")
    weight_transfer: bool = _option(False, "weight_transfer_config", bool)
    batch_sharded_sampling: bool = _option(
        False, "parallel_config.enable_batch_sharded_sampling", bool
    )
    # vLLM may replace these two in its config.
    block_size: int | None = _option(None, "engine_args.block_size", int)
    all2all_backend: str = _option("auto", "engine_args.all2all_backend")

    def filled(self, by: Literal["flag", "place"], held: Mapping[str, object]) -> Self:
        """Takes each option from a command's flags, or from its place in vLLM's config."""
        asked = {}
        for option in fields(self):
            if option.metadata and (value := _at(held, option.metadata[by])) is not None:
                asked[option.name] = option.metadata["read"](value)
        kernels = "--kernel-config" if by == "flag" else "kernel_config"
        dense = "fp8_block_w8a8" if self.fp8_dense_layers else "mxfp8"
        if own := _at(held, f"{kernels}.linear_backend_per_quant.{dense}"):
            asked["linear_backend"] = str(own)
        return replace(self, **asked)

    @property
    def moe_backends(self) -> tuple[str, ...]:
        """The target's, then the draft's, which is the same unless the draft names its own."""
        drafts = [self.draft_moe_backend or self.moe_backend] if self.draft else []
        return (self.moe_backend, *drafts)

    @property
    def fp8_dense_layers(self) -> bool:
        return has_fp8_dense_layers(self.config)


def has_fp8_dense_layers(config: Mapping[str, object]) -> bool:
    """Of the kind that runs on DeepGEMM."""
    quantization = config.get("quantization_config")
    block = quantization.get("weight_block_size") if isinstance(quantization, dict) else None
    return bool(block) and block != [MXFP8_BLOCK] * 2
