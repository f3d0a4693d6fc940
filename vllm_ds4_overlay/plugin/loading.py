"""Loads sharded tensors by the plan, leaves the rest to vLLM, and accounts for every one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.utils import copy_weight_

from vllm_ds4_overlay.checkpoint.dtypes import dtype_name
from vllm_ds4_overlay.checkpoint.ledger import Ledger, some_names
from vllm_ds4_overlay.checkpoint.slicing import load_shard
from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.plan.shard_plan import Dim, ShardPlan
from vllm_ds4_overlay.plan.shards import Shard
from vllm_ds4_overlay.plan.tensors import Catalogue, TensorSpec, draft_tensors, target_tensors
from vllm_ds4_overlay.plugin.any_size import Weights
from vllm_ds4_overlay.plugin.parameters import decoder_layers, find_parameter, region

# vLLM replaces a draft's embedding and head by the target's, whether or not copies are stored.
_SHARED_PARAMETERS = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")


class ReloadGuard(torch.nn.Module, WeightReloadValidator):
    """vLLM asks each such module before a reload moves any weight, so the server lives on."""

    def validate_weight_reload(self) -> None:
        # By then the backend has repacked the parameters, or vLLM has staged new ones.
        raise Ds4Error("weights cannot be reloaded in place under the shard plan; restart instead")


@dataclass(frozen=True)
class _Place:
    parameter: torch.Tensor
    region: torch.Tensor
    shard: Shard


@dataclass
class Loader:
    plan: ShardPlan
    rank: int
    is_draft: bool
    filled: bool

    def load(self, model: Any, weights: Weights, stock: Callable[[Weights], set[str]]) -> set[str]:
        if self.filled:
            ReloadGuard().validate_weight_reload()
        self.filled = True
        specs = list((draft_tensors if self.is_draft else target_tensors)(self.plan.geometry))
        layers, ledger = decoder_layers(model), Ledger(specs)
        local = [spec for spec in specs if spec.layer is None or spec.layer in layers]
        places = {spec.name: p for spec in local if (p := self._place(model, layers, spec))}

        loaded = stock(self._take_sharded(weights, ledger, places))

        ledger.check_complete(lambda spec: self._needed(spec, layers))
        placed = {id(place.parameter) for place in places.values()}
        parameters = dict(model.named_parameters())
        loaded |= {name for name, parameter in parameters.items() if id(parameter) in placed}
        shared = _SHARED_PARAMETERS if self.is_draft else ()
        if unloaded := [name for name in parameters.keys() - loaded if not name.endswith(shared)]:
            raise Ds4Error(f"no tensor of the checkpoint was loaded into {some_names(unloaded)}")
        return loaded

    def _take_sharded(
        self, weights: Weights, ledger: Ledger, places: dict[str, _Place]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            # Target and draft are each offered the other's tensors too.
            if name.startswith("mtp.") != self.is_draft:
                continue
            if Catalogue.is_foreign(name):
                if not self.is_draft:
                    yield name, tensor
                continue
            spec, expert = ledger.enter(name, dtype_name(tensor.dtype), tensor.shape)
            if place := places.get(spec.name):
                destination = place.region if expert is None else place.region[expert]
                if destination.is_meta and not tensor.is_meta:  # left for vLLM to quantize
                    raise BadInputError(f"the shard plan cannot quantize {name} while loading")
                load_shard(destination, tensor, spec, place.shard, copy_weight_)
            elif spec.split is None or not self.plan.splits(spec.split.dim):
                yield name, tensor

    def _place(self, model: Any, layers: dict[int, Any], spec: TensorSpec) -> _Place | None:
        shard = spec.stored_shard(self.plan, self.rank)
        layer = None if spec.layer is None else layers[spec.layer]
        if shard is None or (parameter := find_parameter(model, layer, spec)) is None:
            return None
        place = _Place(parameter, region(parameter, layer, spec), shard)
        planned = spec.allocated_shape(self.plan, self.rank)
        built = tuple(place.region.shape[-len(planned) :])
        # Only an expert backend may round its sizes up further.
        roomy = spec.experts and all(b >= p for b, p in zip(built, planned, strict=True))
        if built != planned and not roomy:
            raise Ds4Error(
                f"vLLM built {list(built)} for {spec.name}; the plan has {list(planned)}"
            )
        return place

    def _needed(self, spec: TensorSpec, layers: dict[int, Any]) -> Iterable[int | None]:
        if spec.layer is not None and spec.layer not in layers:
            return ()
        if not spec.experts:
            return (None,)
        if self.plan.splits(Dim.ROUTED):
            return range(spec.experts)
        return _local_experts(layers[spec.layer or 0].ffn)


def _local_experts(moe: Any) -> list[int]:
    """With expert parallelism vLLM need not even read the other ranks' experts."""
    if moe.use_native_mega_moe:
        slots: Iterable[int] = range(moe.physical_expert_start, moe.physical_expert_end)
    else:
        local = moe.experts.routed_experts.expert_map_manager.map_global_to_local
        slots = (slot for slot in range(moe.n_physical_experts) if local(slot) >= 0)
    return [slot % moe.n_logical_experts for slot in slots]  # spare slots repeat from expert 0
