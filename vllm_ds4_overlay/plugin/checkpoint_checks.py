"""Stops a start, at any size, on a checkpoint that `vllm-ds4 verify` would fail.

A folder is checked once, when the config is made. A download is checked by the workers.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.drafts import FIX_BY_FLAG
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models import find_model
from vllm_ds4_overlay.plugin import config

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig

_passed: set[tuple[str, Path]] = set()  # a worker constructs the target, then the draft


def check_tokenizer(model_config: ModelConfig) -> None:
    """Apart from the weights, since vLLM opens the tokenizer while it makes the config."""
    if not model_config.skip_tokenizer_init:
        from vllm_ds4_overlay.checkpoint.inspection import tokenizer_problems

        folder = Path(model_config.tokenizer)  # as a hub id, it holds no file
        _refuse(folder, list(tokenizer_problems(folder)))


def check_new_config(vllm_config: VllmConfig) -> None:
    """vLLM would load an unfinished download, or a checkpoint that lacks tensors, in silence."""
    for model_config in _checkpoints(vllm_config):
        if folder := config.local_folder(model_config):
            _check(vllm_config, model_config, folder)


def check_in_worker(vllm_config: VllmConfig) -> None:
    """Before the model is built, since the headers decide how it is built."""
    # Ray's workers may be on hosts that made no config, each with its own copy.
    elsewhere = vllm_config.parallel_config.distributed_executor_backend == "ray"
    draft = config.draft_of(vllm_config)
    for model_config in _checkpoints(vllm_config):
        folder = config.local_folder(model_config)
        if model_config.model_weights or (folder and not elsewhere):
            continue
        folder = folder or _download(vllm_config.load_config, model_config)
        for described in (vllm_config.model_config, draft):
            if described is not None and described.model == model_config.model:
                config.correct_formats(described, folder)
        if (key := (vllm_config.instance_id, folder)) not in _passed:
            _check(vllm_config, model_config, folder)
            _passed.add(key)


def _checkpoints(vllm_config: VllmConfig) -> list[ModelConfig]:
    """The target's model config, and the draft's if it has a checkpoint of its own."""
    from vllm_ds4_overlay.policy.planned import CHECKED_FORMATS

    if vllm_config.load_config.load_format not in CHECKED_FORMATS:
        return []
    target, draft = vllm_config.model_config, config.draft_of(vllm_config)
    return [target] if draft is None or draft.model == target.model else [target, draft]


def _download(load_config: LoadConfig, model_config: ModelConfig) -> Path:
    """vLLM's loader would do this a little later, and then finds the files in its cache."""
    from vllm.model_executor.model_loader.weight_utils import (
        download_weights_from_hf,
        maybe_download_from_modelscope,
    )

    name, revision = model_config.model, model_config.revision
    return Path(
        maybe_download_from_modelscope(name, revision)
        or download_weights_from_hf(
            name,
            load_config.download_dir,
            ["*.safetensors"],
            revision,
            ignore_patterns=load_config.ignore_patterns,
        )
    )


def _check(vllm_config: VllmConfig, model_config: ModelConfig, folder: Path) -> None:
    from vllm_ds4_overlay.checkpoint.inspection import inspect

    is_target, draft = model_config is vllm_config.model_config, config.draft_of(vllm_config)
    with_draft = draft is not None and draft.model == model_config.model
    # A draft's own checkpoint need not hold a target.
    model = find_model(config.real_config(model_config)) if is_target else None
    found = inspect(folder, model, with_draft, with_tokenizer=False)
    if not found.files:
        return  # vLLM looks for other kinds of file, and says so if there is none
    wanted = model.draft if model and with_draft else None
    _refuse(folder, found.verdict(config.is_planned(vllm_config.model_config), wanted, FIX_BY_FLAG))


def _refuse(folder: Path, problems: list[str]) -> None:
    if problems:
        more = " `vllm-ds4 verify` lists the other faults." * (len(problems) > 1)
        raise BadInputError(f"{folder} cannot be served: {problems[0].rstrip('.')}.{more}")
