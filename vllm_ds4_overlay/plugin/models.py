"""The target, MTP and DSpark variants: vLLM's own classes, built and loaded by the plan.

This module is loaded for every V4 launch, so it leaves all that could break with a new vLLM to
modules that only a planned launch imports.
"""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from vllm_ds4_overlay.plugin.config import is_planned
from vllm_ds4_overlay.plugin.hooks import require
from vllm_ds4_overlay.plugin.points import MODEL_POINTS

if TYPE_CHECKING:
    from vllm_ds4_overlay.plugin.loading import Loader


@cache
def variant(architecture: str, stock: Any) -> type:
    class Variant(stock):
        # None inside the vision wrapper, and under a pooling adapter at a size that divides.
        _loader: "Loader | None" = None

        def __new__(cls, *, vllm_config: Any = None, prefix: str = "") -> Any:
            if cls is Variant and vllm_config and not is_planned(vllm_config.model_config):
                return stock(vllm_config=vllm_config, prefix=prefix)
            return super().__new__(cls)

        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            construct = super().__init__
            if not is_planned(vllm_config.model_config):
                construct(vllm_config=vllm_config, prefix=prefix)
                return
            require(MODEL_POINTS)
            from vllm_ds4_overlay.plugin.building import build

            self._loader = build(self, construct, architecture, vllm_config, prefix)

        def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
            if self._loader is None:
                return super().load_weights(weights)
            return self._loader.load(self, weights, super().load_weights)

        def compute_logits(self, *args: Any, **kwargs: Any) -> torch.Tensor | None:
            # Trimming the padded ids leaves strided rows, which vLLM's samplers never meet in
            # this model at sizes that divide.
            logits = super().compute_logits(*args, **kwargs)
            return None if logits is None else logits.contiguous()

    Variant.__name__ = Variant.__qualname__ = stock.__name__
    return Variant
