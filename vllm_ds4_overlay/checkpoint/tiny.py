"""Writes a small random checkpoint in the released layout, with a byte-level tokenizer."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.checkpoint.dtypes import TORCH_DTYPES
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPECIAL = [f"<{_BAR}{word}{_BAR}>" for word in ("begin▁of▁sentence", "end▁of▁sentence")]
_MARKUP = [f"<{_BAR}User{_BAR}>", f"<{_BAR}Assistant{_BAR}>", "<think>", "</think>"]
_DSML = f"{_BAR}DSML{_BAR}"
_FP8_SPREAD, _FP4_SPREAD = 64.0, 3.0  # standard deviations of the stored codes
_PACKED = ("I8", "U8")
_NVFP4_SCALE = 2.0**-8

# Mean and spread, by the end of a name. Any other matrix keeps unit variance.
_DISTRIBUTIONS = {
    "embed.weight": (0.0, 1.0),
    "norm.weight": (1.0, 0.1),
    "attn_sink": (1.0, 1.0),
    "gate.bias": (0.0, 0.1),
    "gate.bias_vl": (0.0, 0.1),
    ".ape": (0.0, 0.3),
    "_base": (0.0, 0.3),
    "_scale": (0.7, 0.1),
    "_weight": (0.5, 0.1),
}


def write_checkpoint(folder: Path, config: Mapping[str, Any]) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise BadInputError(f"{folder} exists and is not an empty folder; name a new one")
    folder.mkdir(parents=True, exist_ok=True)
    model = read_model(config)
    tensors = random_tensors(
        [*model.target_tensors, *model.draft_tensors, *model.foreign_tensors], model
    )
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, model.vocab_size, model.MINIATURE.reserved_tokens)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def random_tensors(specs: Iterable[TensorSpec], model: Model) -> dict[str, torch.Tensor]:
    """Each tensor is seeded by its name, so it is the same whatever else is written."""
    by_name = {spec.name: spec for spec in specs}
    tensors = {}
    for spec in by_name.values():
        for name in spec.names():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            matrix, _, kind = spec.name.rpartition(".")
            if kind in ("scale", "weight_scale"):
                weight = by_name[f"{matrix}.weight"]
                values = _scales(spec, weight, generator)
            else:
                values = _values(spec, model, generator)
            tensors[name] = values.to(TORCH_DTYPES[spec.dtype])
    return tensors


def _values(spec: TensorSpec, model: Model, generator: torch.Generator) -> torch.Tensor:
    if spec.dtype in _PACKED:
        return torch.randint(256, spec.shape, generator=generator, dtype=torch.uint8)
    if not spec.shape:  # NVFP4's scale of a whole matrix
        return torch.tensor(_NVFP4_SCALE)
    if spec.dtype == "I64":  # each token's distinct experts
        order = torch.rand(model.vocab_size, model.n_routed_experts, generator=generator).argsort()
        return order[:, : model.num_experts_per_tok].contiguous()
    noise = torch.randn(spec.shape, generator=generator)
    if spec.dtype == "F8_E4M3":
        largest = torch.finfo(torch.float8_e4m3fn).max
        return (noise * _FP8_SPREAD).clamp(-largest, largest)
    for ending, (mean, spread) in _DISTRIBUTIONS.items():
        if spec.name.endswith(ending):
            return mean + spread * noise
    gain = 2.0 if spec.name == "head.weight" else 1.0  # spreads the log-probabilities
    return noise * gain / math.sqrt(spec.shape[-1])


def _scales(spec: TensorSpec, weight: TensorSpec, generator: torch.Generator) -> torch.Tensor:
    """Powers of two that differ between neighbours, so that a misplaced scale shows."""
    packed = weight.dtype in _PACKED
    is_table = weight.name.endswith("embed.weight")  # whose rows are looked up, and not summed
    inputs = 1 if is_table else weight.shape[1] * (2 if packed else 1)
    exponent = round(-math.log2(math.sqrt(inputs) * (_FP4_SPREAD if packed else _FP8_SPREAD)))
    if spec.name.endswith("weight_scale"):
        exponent -= round(math.log2(_NVFP4_SCALE))
    return torch.exp2(exponent - torch.randint(2, spec.shape, generator=generator).float())


def write_tokenizer(folder: Path, size: int, reserved: Mapping[int, str] = {}) -> None:
    """A `reserved` token has its own id, even past the others."""
    tokens = [*_SPECIAL, *_MARKUP, _DSML, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spare = {number: f"<{number}>" for number in range(len(tokens), size)} | dict(reserved)
    vocabulary = {token: number for number, token in (*enumerate(tokens), *spare.items())}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens([*_MARKUP, _DSML, *spare.values()])  # so that they come back as one token
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": _SPECIAL[0],
        "eos_token": _SPECIAL[1],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
