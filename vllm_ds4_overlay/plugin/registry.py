"""Registers the model variants under vLLM's own architecture names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_ds4_overlay.plugin.adapters import BY_CLASS

if TYPE_CHECKING:
    from vllm.model_executor.models.registry import _BaseRegisteredModel


@dataclass(frozen=True)
class _RegisteredVariant:
    """Wraps an entry of vLLM's registry, and loads our variant of its class.

    `register_model` would have vLLM inspect our class in a subprocess and cache the answer under
    our file's hash, where it would outlive an upgrade of vLLM. The stock answer holds for us.
    """

    class_name: str
    stock: _BaseRegisteredModel

    def inspect_model_cls(self) -> object:
        return self.stock.inspect_model_cls()

    def load_model_cls(self) -> type:
        from vllm_ds4_overlay.plugin.variants import variant

        stock: type = self.stock.load_model_cls()
        return variant(self.class_name, stock)


def problems() -> list[str]:
    from vllm import ModelRegistry

    return [f"{name} is gone" for name in BY_CLASS if name not in ModelRegistry.models]


def register_variants() -> None:
    from vllm import ModelRegistry

    for name in BY_CLASS:
        if not isinstance(stock := ModelRegistry.models[name], _RegisteredVariant):
            ModelRegistry.models[name] = _RegisteredVariant(name, stock)
