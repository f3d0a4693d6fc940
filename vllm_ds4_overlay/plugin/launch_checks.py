"""Asks, for a plain `vllm serve` too, what `--dry-run` and `doctor` ask before a start."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.hardware.gpus import check_alike
from vllm_ds4_overlay.models import find_architecture
from vllm_ds4_overlay.plugin import config
from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.transport.settings import AllReduceSettings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.worker_base import WorkerWrapperBase

HOOKS = Hooks(until="vLLM refuses V4 on a host where DeepGEMM or the MoE backend cannot run")


def request_of(vllm_config: VllmConfig, engine_args: EngineArgs | None = None) -> LaunchRequest:
    """What this config asks of vLLM. A worker has no `engine_args`."""
    from vllm.platforms import current_platform

    model, speculative = vllm_config.model_config, vllm_config.speculative_config
    method = speculative.method if speculative and speculative.model == model.model else None
    nvidia = current_platform.is_cuda() or bool(Variable.SIM.text())
    chip = current_platform.get_device_capability() if nvidia else None
    return LaunchRequest(
        config.real_config(model) | {"architectures": model.hf_config.architectures},
        config.parallelism(vllm_config.parallel_config),
        os.environ,
        draft=next((draft for draft in Draft if draft == method), None),
        nvidia=nvidia,
        chip=(chip.major, chip.minor) if chip else None,
    ).filled("place", vars(vllm_config) | {"engine_args": engine_args})


def _is_ours(vllm_config: VllmConfig) -> bool:
    model = vllm_config.model_config
    return bool(
        model and config.architecture_of(model) and find_architecture(config.real_config(model))
    )


def check_config(engine_args: EngineArgs, vllm_config: VllmConfig) -> None:
    """Refuses options that V4 would ignore, or fail on once its weights are loaded."""
    if not _is_ours(vllm_config):
        return
    from vllm_ds4_overlay.plugin.optional_plan import plan_if_smaller
    from vllm_ds4_overlay.policy.all_reduce import missed_decoding
    from vllm_ds4_overlay.policy.refusals import check_request

    request = request_of(vllm_config, engine_args)
    check_request(request)
    plan_if_smaller(vllm_config, request)
    hidden, settings = vllm_config.model_config.get_hidden_size(), AllReduceSettings.from_env()
    streams, tokens = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
    if missed := missed_decoding(settings, hidden, streams, request.draft, tokens):
        logger.warning("DS4: %s", missed)


@HOOKS.wrap(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
    reason="without nvcc or a new enough driver, V4 crashes once its weights are loaded",
)
def _check_host(original: Callable[..., object], wrapper: WorkerWrapperBase) -> object:
    """Before the ranks meet, so that none waits for one that cannot start."""
    from vllm.platforms import current_platform

    if current_platform.is_cuda() and _is_ours(wrapper.vllm_config):
        from vllm_ds4_overlay.policy import toolchain
        from vllm_ds4_overlay.policy.planned import check_plannable
        from vllm_ds4_overlay.policy.refusals import check_attention_on

        chip = _checked_chip(wrapper)
        # The config was made for the head's first card, and this one may be another.
        request = replace(request_of(wrapper.vllm_config), chip=chip)
        model = wrapper.vllm_config.model_config
        if architecture := config.architecture_of(model):
            if config.is_planned(model):
                check_plannable(request, architecture)
            check_attention_on(chip, request, architecture)
        found = toolchain.host_problems(
            os.environ, [chip], request.moe_backends, request.fp8_dense_layers, _driver_cuda
        )
        if problem := next(found, None):
            raise Ds4Error(str(problem))
    return original(wrapper)


def _checked_chip(wrapper: WorkerWrapperBase) -> Capability:
    """This rank's chip, if it can run the kernels that are chosen for the first GPU."""
    import torch
    from vllm.platforms import current_platform
    from vllm.platforms.interface import set_assigned_physical_gpu_ids

    # The rank's GPU is found as `Worker.init_device` will find it.
    parallel = wrapper.vllm_config.parallel_config
    if parallel.assigned_physical_gpu_ids is not None:
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    index = parallel.get_local_gpu_index(wrapper.worker.local_rank)
    if index >= (count := torch.cuda.device_count()):
        raise BadInputError(f"this launch needs {index + 1} GPUs or more, and CUDA shows {count}")
    gpus = {}
    for device in (0, current_platform.logical_device_id_to_visible_device_id(index)):
        card = torch.cuda.get_device_properties(device)
        number = current_platform.visible_device_id_to_physical_device_id(device)
        # vLLM asks NVML, which counts in PCI order. CUDA counts from the fastest by default.
        chip, by_nvml = (card.major, card.minor), current_platform.get_device_capability(device)
        if by_nvml and (by_nvml.major, by_nvml.minor) != chip:
            raise BadInputError(
                f"CUDA takes the {card.name} for GPU {number}, and vLLM takes another chip for "
                "it; set CUDA_DEVICE_ORDER=PCI_BUS_ID"
            )
        gpus[str(number)] = card.name, chip
    check_alike(gpus)
    return chip


def _driver_cuda() -> tuple[int, int]:
    from cuda.bindings import driver

    _, version = driver.cuDriverGetVersion()
    return version // 1000, version % 1000 // 10
