"""What `vllm-ds4 plan` prints."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from vllm_ds4_overlay.base.columns import columns
from vllm_ds4_overlay.base.units import GIB, MIB, format_bytes
from vllm_ds4_overlay.estimate.advice import Alternative
from vllm_ds4_overlay.estimate.fit import ERROR_BYTES, Estimate, GpuMemory
from vllm_ds4_overlay.estimate.host import HostTables
from vllm_ds4_overlay.launch.written_profile import limit_keys
from vllm_ds4_overlay.sharding.plan import HEADS, ROUTED

_BAR_WIDTH = 32
_ASK_FOR_MEMORY = ", or --gpu NAME --gpus N for a recommendation"
DRAFTS = {None: "no draft", "mtp": "its MTP draft", "dspark": "its DSpark draft"}


def show(name: str, found: Estimate, advice: Sequence[Alternative], as_json: bool) -> None:
    if as_json:
        others = advice_documents(advice)
        print(json.dumps({"model": name, **document(found), "alternatives": others}, indent=2))
        return
    experts = found.footprint.plan.experts
    print(f"{name} at {found.sharding.shape}, with {DRAFTS[found.footprint.draft]}")
    print(f"Routed experts are {experts}, because {experts.why}.\n")
    print(columns(_sizes(found), "<>><"), end="\n\n")
    print(columns(_gpus(found), "<<>>><" if found.gpus[0].card_bytes else "<<>><"), end="\n\n")
    for paragraph in _verdict(found):
        print(paragraph)
    if found.fits:
        print(users(found))
    if host := tables(found).describe():
        print(host)
    print_advice(advice)


def users(found: Estimate) -> str:
    most = found.limits.max_num_seqs
    return (
        f"The cache holds {found.users} users with {found.user_tokens:,} tokens each, and one "
        f"more costs {format_bytes(_user_bytes(found))} on a GPU."
        + f" MAX_NUM_SEQS serves {most} at once."
        * ((found.users or 0) > most)
    )


def _user_bytes(found: Estimate) -> int:
    return found.user_blocks * max(gpu.block_bytes for gpu in found.gpus)


def advice_documents(advice: Sequence[Alternative]) -> list[dict[str, Any]]:
    return [{"change": one.change, **document(one.estimate)} for one in advice]


def print_advice(advice: Sequence[Alternative]) -> None:
    if advice:
        print("\nWhat would fit:")
    for one in advice:
        print(f"  {one.change}: {one.estimate.kv_tokens:,} KV tokens with {keys(one.estimate)}")


def compare(name: str, estimates: Sequence[Estimate], refused: list[int], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"model": name, "plans": [document(e) for e in estimates]}, indent=2))
        return
    first = estimates[0]
    stages = f", in {first.sharding.pp} pipeline stages" * (first.sharding.pp > 1)
    print(f"{name} with {DRAFTS[first.footprint.draft]}{stages}; sizes are the fullest GPU's\n")
    rows = [["TP", "heads", "experts", "weights", "buffers", "KV tokens", ""]]
    for found in estimates:
        fullest, plan = max(found.gpus, key=lambda gpu: gpu.weight_bytes), found.footprint.plan
        outcome = [f"{found.kv_tokens:,}", keys(found)] if found.fits else ["", ""]
        if found.fits is False:
            outcome = ["-", f"does not fit: {format_bytes(found.short_bytes)} short"]
        outcome[1] += " (marginal)" * found.marginal
        sizes = [_size(fullest.weight_bytes), _size(fullest.buffer_bytes)]
        experts = f"{plan.experts} {_shares(found, ROUTED)}"
        rows.append([str(plan.parallel.tp), str(plan.virtual(HEADS)), experts, *sizes, *outcome])
    print(columns([row[:5] for row in rows] if first.fits is None else rows, ">><>>><"))
    if refused:
        print(f"\nTP {', '.join(map(str, refused))} would be refused; --tp N says why.")
    if least := sum(tables(first).exact):
        print(f"\nThe Engram tables take at least {format_bytes(least)} of host memory too.")
    print("\nAdd --tp N for each GPU's share" + _ASK_FOR_MEMORY * (first.fits is None) + ".")


def document(found: Estimate) -> dict[str, Any]:
    plan = found.footprint.plan
    return {
        "tp": found.sharding.tp,
        "pp": found.sharding.pp,
        "draft": found.footprint.draft,
        "layout": str(plan.experts),
        "virtual": {name: _virtual(found, dim) for name, dim in plan.reported.items()},
        "partition": [len(layers) for layers in found.stages],
        "ranks": [
            asdict(gpu) | {"rank": number, "request_bytes": found.request_bytes(gpu)}
            for number, gpu in enumerate(found.gpus)
        ],
        "gpu_memory_utilization": found.gpu_mem or 1.0,
        "max_num_batched_tokens": found.limits.max_batched,
        "max_num_seqs": found.limits.max_num_seqs,
        "max_model_len": found.limits.max_model_len,
        "reserve_bytes": max(gpu.workspace_bytes + gpu.activation_bytes for gpu in found.gpus),
        "request_blocks": found.request_blocks,
        "kv_blocks": found.kv_blocks,
        "kv_tokens": found.kv_tokens,
        "users": found.users,
        "user_tokens": found.user_tokens,
        "user_bytes": _user_bytes(found),
        "host_pinned_bytes": sum(tables(found).pinned),
        "host_huge_page_bytes": sum(tables(found).exact),
        "fits": found.fits,
        "marginal": found.marginal,
        "short_bytes": found.short_bytes,
    }


def tables(found: Estimate) -> HostTables:
    return HostTables.of(found.footprint.model, found.sharding.tp)


def _virtual(found: Estimate, dim: str) -> int:
    return sum(shard.allocated for shard in found.footprint.plan.shards(dim))


def _shares(found: Estimate, dim: str) -> str:
    lengths = [shard.length for shard in found.footprint.plan.shards(dim)]
    return (
        f"{len(lengths)} x {lengths[0]}" if len(set(lengths)) == 1 else "/".join(map(str, lengths))
    )


def _sizes(found: Estimate) -> Iterator[list[str]]:
    yield ["", "real", "virtual", "real share of each rank"]
    for dim in found.footprint.plan.reported.values():
        plan, shares = found.footprint.plan, _shares(found, dim)
        turning = ", rotating by layer" * (dim == ROUTED and plan.experts.rotated)
        yield [dim, str(plan.shard(dim, 0).total), str(_virtual(found, dim)), shares + turning]


def _gpus(found: Estimate) -> Iterator[list[str]]:
    sized = found.gpus[0].card_bytes is not None
    legend = "# weights  + buffers" + "  . rest of the card" * sized
    yield ["GPU", "layers", "weights", "buffers", *["room for KV"] * sized, legend]
    scale = max(max(g.card_bytes or 0, g.weight_bytes + g.buffer_bytes) for g in found.gpus)
    for number, gpu in enumerate(found.gpus):
        layers = found.stages[gpu.stage]
        held = (gpu.weight_bytes, gpu.buffer_bytes, gpu.room_bytes)
        sizes = [_size(size) for size in held if size is not None]
        yield [str(number), f"{layers[0]}-{layers[-1]}", *sizes, _bar(gpu, scale)]


def _bar(gpu: GpuMemory, scale: int) -> str:
    """What lies past the end of the card is drawn as `!`."""
    edges = (gpu.weight_bytes, gpu.weight_bytes + gpu.buffer_bytes, gpu.card_bytes or 0)
    weights, buffers, card = (round(_BAR_WIDTH * edge / scale) for edge in edges)
    bar = ("#" * weights).ljust(buffers, "+").ljust(card, ".")
    return bar[:card].ljust(len(bar), "!") if gpu.card_bytes else bar


def _verdict(found: Estimate) -> Iterator[str]:
    request = format_bytes(max(map(found.request_bytes, found.gpus)))
    if found.kv_short_bytes:
        yield f"Does not fit: the fixed KV cache is {format_bytes(found.kv_short_bytes)} short."
    elif found.fits is False:
        yield (
            f"Does not fit: the tightest GPU is {format_bytes(found.short_bytes)} short with "
            f"{keys(found)}."
        )
    elif found.fits:
        if found.gpus[0].card_bytes:
            yield f"Fits with {keys(found)}."
        requests = (found.kv_tokens or 0) / found.limits.max_model_len
        yield f"KV cache: about {found.kv_tokens:,} tokens, or {requests:.2f} full requests."
    if found.marginal:
        yield (
            f"That is marginal: it is {format_bytes(abs(found.margin_bytes or 0))} from the limit, "
            f"and the estimate may be {format_bytes(ERROR_BYTES)} off."
        )
    if found.gpus[0].card_bytes is None and len(found.stages) > 1:
        yield f"For equal GPUs: PP_LAYERS={limit_keys(found)['PP_LAYERS']}"
    yield (
        f"A request of {found.limits.max_model_len:,} tokens needs {request} of KV cache on a GPU, "
        f"with batches of {found.limits.max_batched:,} tokens."
    )
    if found.gpus[0].card_bytes is None:
        yield "Add --gpu NAME, or --gpu-memory 96GiB, to see whether it fits."
    else:
        last = found.gpus[-1]
        yield (
            f"The room is what is left after {format_bytes(last.workspace_bytes)} of workspaces, "
            f"{format_bytes(last.activation_bytes)} of activations, and vLLM's free margin."
        )


def keys(found: Estimate, with_layers: bool = True) -> str:
    """As a profile or `serve` takes them."""
    pairs = limit_keys(found).items()
    return " ".join(f"{key}={value}" for key, value in pairs if with_layers or key != "PP_LAYERS")


def _size(num_bytes: int) -> str:
    unit, name = (GIB, "GiB") if abs(num_bytes) >= GIB // 10 else (MIB, "MiB")
    return f"{num_bytes / unit:.2f} {name}"
