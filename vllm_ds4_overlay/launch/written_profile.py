"""Writes an estimate's settings as a profile."""

import re
from collections.abc import Iterator
from pathlib import Path

from vllm_ds4_overlay.base.drafts import MODE_OF_DRAFT
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.files import write_new
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.estimate.fit import Estimate
from vllm_ds4_overlay.estimate.host import HUGE_PAGES_FLAG, HostTables
from vllm_ds4_overlay.hardware.backends import AUTO_BACKEND, B12X_A16
from vllm_ds4_overlay.hardware.cards import dotted
from vllm_ds4_overlay.hardware.gpu_set import GpuSet
from vllm_ds4_overlay.models import find_release
from vllm_ds4_overlay.sharding.plan import Layout

EXAMPLE_NETWORK = "192.0.2."  # reserved for documentation by RFC 5737


def limit_keys(found: Estimate) -> dict[str, object]:
    """The keys that decide whether it fits."""
    limits, layers = found.limits, ",".join(str(len(stage)) for stage in found.stages)
    keys = {
        "GPU_MEM": found.gpu_mem,
        "MAX_BATCHED": limits.max_batched,
        "MAX_NUM_SEQS": limits.max_num_seqs,
        "MAX_MODEL_LEN": limits.max_model_len,
        "PP_LAYERS": len(found.stages) > 1 and layers,
    }
    return {key: value for key, value in keys.items() if value}


def write_profile(path: Path, model: str, found: Estimate, gpu_set: GpuSet) -> None:
    """Writes only a profile that `serve` accepts, and for its owner alone: a key may follow."""
    # These are slow to import, and a plan that writes nothing does without them.
    from vllm_ds4_overlay.launch.checks import check_deployment
    from vllm_ds4_overlay.launch.deployment import resolve
    from vllm_ds4_overlay.launch.entries import read_text
    from vllm_ds4_overlay.launch.profile import Profile
    from vllm_ds4_overlay.launch.user_flags import apply_flags

    text = "\n".join(_lines(model, found, gpu_set)) + "\n"
    try:
        profile = Profile(str(path), {}).overridden(read_text(text, str(path)))
        check_deployment(resolve(*apply_flags(profile, ())))
    except BadInputError as error:
        raise BadInputError(f"nothing was written, as it would not start. {error}") from None
    try:
        write_new(path, text.encode(), 0o600)
    except OSError as error:
        raise BadInputError(f"cannot write {path}: {error.strerror}; choose another name") from None


def _lines(model: str, found: Estimate, gpu_set: GpuSet) -> Iterator[str]:
    sharding, folder = found.sharding, Path(model)
    checkpoint = str(folder.absolute()) if folder.exists() else find_release(model) or model
    if not checkpoint.isprintable():
        raise BadInputError("a profile cannot hold the control characters in this model's path")
    sizes = [f"{(gpu.card_bytes or 0) // MIB}MiB" for gpu in found.gpus]
    keys = {
        "MODEL": "'" + re.sub(r"['\\]", r"\\\g<0>", checkpoint) + "'",
        "GPUS": ",".join(gpu_set.indices),
        "TP": sharding.tp,
        "PP": sharding.pp > 1 and sharding.pp,
        "CARD_MEMORY": ",".join(sizes if len(set(sizes)) > 1 else sizes[:1]),
        "CARD_CHIP": gpu_set.known_chip and dotted(gpu_set.known_chip),
        "BACKEND": sharding.backend == B12X_A16 and "b12x-a16",
        "MOE_BACKEND": sharding.backend not in (B12X_A16, AUTO_BACKEND) and sharding.backend,
        "LAYOUT": sharding.layout is not Layout.AUTO and sharding.layout,
        "MODE": MODE_OF_DRAFT[found.footprint.draft],
        **limit_keys(found),
        "GRAPH": found.limits.graph_tokens,
        "KV_CACHE_MEMORY": found.kv_bytes,
        "EXTRA_ARGS": any(HostTables.of(found.footprint.model, 1).exact) and f'"{HUGE_PAGES_FLAG}"',
    }
    cards = gpu_set.describe(len(found.gpus))
    yield f"# {cards}, with about {found.kv_tokens:,} KV tokens. Written by `vllm-ds4 plan`."
    yield from (f"{key}={value}" for key, value in keys.items() if value)
    if gpu_set.integrated and len(found.gpus) > 1:  # each is a node of its own
        yield "\n# Change these to your own. The bundled Spark profiles show the ports' settings."
        yield from (f"NODE{n}_ADDRESS={EXAMPLE_NETWORK}{10 + n}" for n in range(len(found.gpus)))
