"""Loads sharded tensors by the plan, leaves the rest to vLLM, and accounts for every one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import Module
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.utils import copy_weight_

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.checkpoint.dtypes import dtype_name
from vllm_ds4_overlay.checkpoint.ledger import Ledger, some_names
from vllm_ds4_overlay.checkpoint.slicing import Job, copy_pool, load_shard
from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.plugin.adapter import Adapter
from vllm_ds4_overlay.plugin.any_size import Weights
from vllm_ds4_overlay.sharding.plan import ROUTED, ShardPlan
from vllm_ds4_overlay.sharding.shards import Shard
from vllm_ds4_overlay.sharding.tensors import TensorSpec

# Their tensors are views of mapped files. Other readers may reuse a buffer for the next tensor.
_MAPPED_FORMATS = ("auto", "hf", "safetensors")


class ReloadGuard(Module, WeightReloadValidator):
    """Refuses a reload of the weights. vLLM asks before it moves any, so the server lives on."""

    def validate_weight_reload(self) -> None:
        # By then the backend has repacked the parameters, or vLLM has staged new ones.
        raise Ds4Error("weights cannot be reloaded in place under the shard plan; restart instead")


@dataclass(frozen=True)
class _Destination:
    parameter: torch.Tensor
    region: torch.Tensor
    shard: Shard


@dataclass
class Loader:
    adapter: Adapter
    model: Model
    plan: ShardPlan
    rank: int
    is_draft: bool
    load_format: str
    filled: bool = False

    def load(
        self, module: Module, weights: Weights, stock: Callable[[Weights], set[str]]
    ) -> set[str]:
        if self.filled or self.load_format == "dummy":
            ReloadGuard().validate_weight_reload()
        self.filled = True
        specs = self.model.draft_tensors if self.is_draft else self.model.target_tensors
        adapter, ledger = self.adapter, Ledger(specs)
        layers = adapter.decoder_layers(module)
        owners: dict[int | None, Module] = {None: getattr(module, "language_model", module)}
        owners.update(layers.items())
        destinations = {
            spec.name: found
            for spec in specs
            if spec.layer in owners
            and self._holds(spec)
            and (found := self._destination(owners[spec.layer], spec))
        }

        loaded = stock(self._take_all(weights, ledger, destinations))

        ledger.check_complete(lambda spec: self._needed(spec, layers))
        placed = {id(place.parameter) for place in destinations.values()}
        parameters = dict(module.named_parameters())
        loaded |= {name for name, parameter in parameters.items() if id(parameter) in placed}
        shared = adapter.SHARED_PARAMETERS if self.is_draft else ()
        if unloaded := [name for name in parameters.keys() - loaded if not name.endswith(shared)]:
            raise Ds4Error(f"no tensor of the checkpoint was loaded into {some_names(unloaded)}")
        return loaded

    def _take_all(
        self, weights: Weights, ledger: Ledger, destinations: dict[str, _Destination]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Every copy is done before vLLM's loader sees the end of the tensors."""
        device = next(iter(destinations.values())).region.device
        is_mapped = self.load_format in _MAPPED_FORMATS and device.type != "meta"
        with copy_pool(device) if is_mapped else nullcontext(lambda job: job()) as run:
            yield from self._take_sharded(weights, ledger, destinations, run)

    def _take_sharded(
        self,
        weights: Weights,
        ledger: Ledger,
        destinations: dict[str, _Destination],
        run: Callable[[Job], None],
    ) -> Iterator[tuple[str, torch.Tensor]]:
        names = self.model.TENSOR_NAMES
        for name, tensor in weights:
            # Target and draft are each offered the other's tensors too.
            if name.startswith(names.draft_prefix) != self.is_draft:
                continue
            if names.foreign.match(name):
                if not self.is_draft:
                    yield name, tensor
                continue
            spec, expert = ledger.enter(name, dtype_name(tensor.dtype), tensor.shape)
            if place := destinations.get(spec.name):
                destination = place.region if expert is None else place.region[expert]
                if destination.is_meta and not tensor.is_meta:  # left for vLLM to quantize
                    raise BadInputError(f"the shard plan cannot quantize {name} while loading")
                part = (tensor, spec, place.shard)
                run(partial(load_shard, destination, *part, copy_weight_, spec.row_copies))
            elif self._holds(spec) and not (spec.split and self.plan.splits(spec.split.dim)):
                yield name, tensor

    def _holds(self, spec: TensorSpec) -> bool:
        return not (spec.needs_heads and self.plan.attention_free[self.rank])

    def _destination(self, owner: Module, spec: TensorSpec) -> _Destination | None:
        split, shard = spec.split, spec.stored_shard(self.plan, self.rank)
        if split is None or shard is None:
            return None
        path, _, name = split.parameter.rpartition(".")
        owner = owner.get_submodule(path)
        # Some of vLLM's layers call a scale its inverse.
        parameter = getattr(owner, name, getattr(owner, f"{name}_inv", None))
        if parameter is None and spec.layer is None:
            return None  # the embedding or head of another pipeline stage
        if parameter is None:
            raise BadInputError(
                f"the config leaves {spec.name.rpartition('.')[0]} unquantized (ignored_layers or "
                "modules_to_not_convert), and the shard plan has no such mixed layout"
            )
        region = parameter.data[: shard.allocated] if split.front else parameter.data
        if split.half is not None:
            region = region.chunk(2, dim=-2)[split.half]  # routed experts keep their leading axis
        rows, *rest = spec.allocated_shape(self.plan, self.rank)
        planned = (rows * spec.row_copies, *rest)
        built = tuple(region.shape[-len(planned) :])
        # Only an expert backend may round its sizes up further.
        roomy = spec.experts and all(b >= p for b, p in zip(built, planned, strict=True))
        if built != planned and not roomy:
            raise Ds4Error(
                f"vLLM built {list(built)} for {spec.name}; the plan has {list(planned)}"
            )
        return _Destination(parameter, region, shard)

    def _needed(self, spec: TensorSpec, layers: dict[int, Module]) -> Iterable[int | None]:
        if spec.layer is not None and spec.layer not in layers:
            return ()
        if not spec.experts:
            return (None,)
        if self.plan.splits(ROUTED):
            return range(spec.experts)
        # With expert parallelism, vLLM need not even read the other ranks' experts.
        return self.adapter.local_experts(layers[spec.layer or 0])
