"""Subclasses vLLM's model classes, so that they are built and loaded by the plan.

This module is loaded at every size, so it leaves the plan's code to modules that it imports later.
"""

from __future__ import annotations

from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from vllm_ds4_overlay.plugin import any_size
from vllm_ds4_overlay.plugin.adapters import BY_CLASS
from vllm_ds4_overlay.plugin.config import is_planned

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_ds4_overlay.plugin.loading import Loader


@cache
def variant(class_name: str, stock: Any) -> type:
    adapter = BY_CLASS[class_name]

    class Variant(stock):
        # None inside the vision wrapper, and under a pooling adapter at a size that divides.
        ds4_loader: Loader | None = None

        def __new__(cls, *, vllm_config: VllmConfig | None = None, prefix: str = "") -> Any:
            if cls is Variant and vllm_config and not is_planned(vllm_config.model_config):
                with any_size.constructing(vllm_config, class_name):
                    model = stock(vllm_config=vllm_config, prefix=prefix)
                if class_name == adapter.TARGET_CLASS:
                    adapter.finish(model, vllm_config, None)
                model.load_weights = partial(
                    any_size.load, adapter, vllm_config.model_config, model.load_weights
                )
                return model
            return super().__new__(cls)

        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            construct = partial(super().__init__, vllm_config=vllm_config, prefix=prefix)
            with any_size.constructing(vllm_config, class_name):
                if is_planned(vllm_config.model_config):
                    from vllm_ds4_overlay.plugin.building import build

                    self.ds4_loader = build(self, construct, class_name, vllm_config, prefix)
                else:
                    construct()
            self._load = partial(any_size.load, adapter, vllm_config.model_config)

        def load_weights(self, weights: any_size.Weights) -> set[str]:
            load = super().load_weights
            if self.ds4_loader is not None:
                load = partial(self.ds4_loader.load, self, stock=load)
            return self._load(load, weights)

        def compute_logits(self, *args: object, **kwargs: object) -> torch.Tensor | None:
            # Trimming the padded ids leaves strided rows, which vLLM's samplers never meet in
            # this model at sizes that divide.
            logits = super().compute_logits(*args, **kwargs)
            return None if logits is None else logits.contiguous()

    Variant.__name__ = Variant.__qualname__ = stock.__name__
    return Variant
