"""The folder that a rehearsal serves: a real config, a small tokenizer and no weights."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.checkpoint.source import CONFIG, offline_config
from vllm_ds4_overlay.checkpoint.tiny import write_tokenizer
from vllm_ds4_overlay.launch.deployment import Deployment, hub_cache

VOCABULARY = 640  # of the tokenizer; the model keeps its own


def write_stand_in(folder: Path, deployment: Deployment, layers: int | None) -> dict[str, Any]:
    name = deployment.checkpoint(deployment.here.node_rank)
    config = offline_config(name, deployment.here.revision, hub_cache(deployment.profile))
    if config is None:
        raise BadInputError(
            f"the {CONFIG} of {name} is not on this host, and a rehearsal downloads nothing. "
            "Set MODEL to a folder that holds it, or to a built-in name such as flash-0731"
        )
    if layers is not None:
        config = deployment.architecture.cut_to(config, layers)
    config = deployment.architecture.with_tokenizer(config, VOCABULARY)
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config))
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        shutil.copy(Path(name, "hf_quant_config.json"), folder)
    write_tokenizer(folder, VOCABULARY, deployment.architecture.RESERVED_TOKENS)
    return config
