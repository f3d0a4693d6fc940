"""Cuts stored tensors for every rank with the loader's own code, and joins the parts again."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from vllm_ds4_overlay.base.units import MIB, ceil_div
from vllm_ds4_overlay.checkpoint.slicing import load_shard
from vllm_ds4_overlay.sharding.plan import ShardPlan
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_PIECE_BYTES = 32 * MIB
_UNWRITTEN = 0xFF  # NaN in every float format
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_file(
    path: Path,
    specs: Mapping[str, TensorSpec],
    plan: ShardPlan,
    advance: Callable[[TensorSpec], None],
) -> Iterator[str]:
    """Yields a line for each tensor that does not rejoin."""
    for name, tensor in _tensors(path, specs):
        if fault := rejoin_fault(tensor, specs[name], plan):
            yield f"{name} in {path.name}: {fault}"
        advance(specs[name])


def _tensors(path: Path, names: Mapping[str, TensorSpec]) -> Iterator[tuple[str, torch.Tensor]]:
    """In the file's order. Read, not mapped: a mapping would grow to the size of the file."""
    with safe_open(path, framework="pt", backend="pread") as file:
        for name in file.offset_keys():
            if name in names:
                yield name, file.get_tensor(name)


def rejoin_fault(tensor: torch.Tensor, spec: TensorSpec, plan: ShardPlan) -> str | None:
    assert spec.split is not None
    axis, pieces = spec.split.axis, ceil_div(tensor.nbytes, _PIECE_BYTES)
    for piece in tensor.chunk(pieces, 1 - axis) if tensor.dim() == 2 else [tensor]:
        joined = 0  # counted here, so that a plan whose parts overlap or leave a gap is caught
        for rank in range(plan.parallel.tp):
            shard = spec.stored_shard(plan, rank)
            assert shard is not None
            shape = [shard.allocated if n == axis else size for n, size in enumerate(piece.shape)]
            held = torch.empty(shape, dtype=piece.dtype)
            held.view(torch.uint8).fill_(_UNWRITTEN)
            load_shard(held, piece, spec, shard)
            real, padding = held.split([shard.length, shard.allocated - shard.length], axis)
            if not _same_bits(real, piece.narrow(axis, joined, shard.length)):
                return f"rank {rank}'s part is not the next part of the tensor"
            if not _is_inert(padding, spec):
                return f"rank {rank}'s padding is not inert"
            joined += shard.length
        if joined != piece.shape[axis]:
            return f"the ranks hold {joined} of its {piece.shape[axis]} entries"
    return None


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    bits = _BITS[one.element_size()]
    return bool((one.view(bits).numpy() == other.view(bits).numpy()).all())


def _is_inert(padding: torch.Tensor, spec: TensorSpec) -> bool:
    """Weights must be zero. A scale only multiplies those zeros, so any finite one will do."""
    bits = padding.view(_BITS[padding.element_size()]).numpy()
    if not spec.name.endswith("scale"):
        return not bits.any()
    if padding.is_floating_point():
        return bool(padding.float().isfinite().all())
    return not (bits == _UNWRITTEN).any()
