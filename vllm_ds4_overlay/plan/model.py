"""A model as the memory estimate sees it: its geometry, and the sizes that only serving needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.geometry import Geometry
from vllm_ds4_overlay.plan.tensors import TensorSpec, draft_tensors, target_tensors

# Far above any released model, and low enough that a wrong config is answered at once.
_LIMITS = {"layers": 512, "draft_stages": 16, "experts": 4096}
_LARGEST_SIZE = 1 << 24


@dataclass(frozen=True)
class Model:
    geometry: Geometry
    positions: int  # the longest sequence
    window: int  # of the uncompressed attention that every layer has
    rope_dim: int
    index_topk: int
    dspark_layers: tuple[int, ...]  # the target layers whose output DSpark reads
    config: Mapping[str, Any] = field(compare=False, repr=False)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Model":
        try:
            geometry = Geometry.from_config(config)
            tapped = tuple(config.get("dspark_target_layer_ids") or ())
            inside = all(type(layer) is int and 0 <= layer < geometry.layers for layer in tapped)
        except (TypeError, AttributeError) as error:
            raise BadInputError(f"config: a value has the wrong type ({error})") from None
        if not inside:
            raise BadInputError("config: dspark_target_layer_ids must be layers of the model")
        for name, size in {"layers": geometry.layers, **vars(geometry)}.items():
            if name in ("shared_width", "draft_stages") or type(size) is int:
                _checked(name, size, 0, _LIMITS.get(name, _LARGEST_SIZE))
        if geometry.fp8_block is not None:
            _checked("weight_block_size", geometry.fp8_block, 1, _LARGEST_SIZE)
        keys = ("max_position_embeddings", "sliding_window", "qk_rope_head_dim", "index_topk")
        positions, window, rope, topk = (_checked(k, config.get(k), 1, _LARGEST_SIZE) for k in keys)
        return cls(geometry, positions, window, rope, topk, tapped, config)

    @cached_property
    def target_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(target_tensors(self.geometry))

    @cached_property
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(draft_tensors(self.geometry))


def _checked(name: str, size: Any, least: int, most: int) -> int:
    if type(size) is not int or not least <= size <= most:
        raise BadInputError(
            f"config: {name} must be a whole number from {least} to {most}, not {size!r:.40}"
        )
    return size
