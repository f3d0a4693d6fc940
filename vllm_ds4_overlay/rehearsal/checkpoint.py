"""The folder that a rehearsal serves: a real config, a small tokenizer and no weights."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.checkpoint.source import CONFIG, offline_config
from vllm_ds4_overlay.checkpoint.tiny import write_tokenizer
from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch.serving import Serving, hub_cache

VOCABULARY = 640  # of the tokenizer; the model keeps its own
_BY_LAYER = ("compress_ratios", "layer_types", "mlp_layer_types")


def write_stand_in(folder: Path, serving: Serving, layers: int | None) -> dict[str, Any]:
    name = serving.checkpoint(serving.here.node_rank)
    config = offline_config(name, serving.here.revision, hub_cache(serving.profile))
    if config is None:
        raise BadInputError(
            f"the {CONFIG} of {name} is not on this host, and a rehearsal downloads nothing. "
            "Set MODEL to a folder that holds it, or to a built-in name such as flash-0731"
        )
    if layers is not None:
        config = cut_to(config, layers)
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config))
    if (quantization := Path(name, "hf_quant_config.json")).is_file():
        shutil.copy(quantization, folder)
    write_tokenizer(folder, VOCABULARY)
    return config


def cut_to(config: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Keeps the first layers and the draft. DSpark then reads the last of those layers."""
    total, taps = config.get("num_hidden_layers"), len(config.get("dspark_target_layer_ids") or ())
    if type(total) is not int or not max(taps, 1) <= layers <= total:
        raise BadInputError(f"--layers must be {max(taps, 1)} to {total} for this model")
    cut = {**config, "num_hidden_layers": layers}
    cut |= {key: config[key][:layers] + config[key][total:] for key in _BY_LAYER if config.get(key)}
    if "num_hash_layers" in config:
        cut["num_hash_layers"] = min(config["num_hash_layers"], layers)
    if taps:
        cut["dspark_target_layer_ids"] = list(range(layers - taps, layers))
    return cut
