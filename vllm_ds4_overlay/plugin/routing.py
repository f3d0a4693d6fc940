"""Decides whether a launch gets our all-reduce, and if so names our communicator to vLLM."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plugin.config import is_planned
from vllm_ds4_overlay.plugin.hooks import Hook, Point, require
from vllm_ds4_overlay.plugin.log import logger
from vllm_ds4_overlay.plugin.settings import AllReduceMode, all_reduce_mode

_STOCK = "vllm.distributed.device_communicators"
_OURS = "vllm_ds4_overlay.plugin.communicator"
_COMMUNICATORS = {
    f"{_STOCK}.cuda_communicator.CudaCommunicator": f"{_OURS}.RoutedCudaCommunicator",
    f"{_STOCK}.cpu_communicator.CpuCommunicator": f"{_OURS}.RoutedCpuCommunicator",
}
POINTS = tuple(
    Point(":".join(name.rsplit(".", 1)), ("cpu_group", "device", "unique_name"))
    for name in _COMMUNICATORS
)


def _communicator(original: Callable[[], str]) -> str:
    from vllm.config import get_current_vllm_config_or_none

    stock, vllm_config, mode = original(), get_current_vllm_config_or_none(), all_reduce_mode()
    if vllm_config is None or vllm_config.model_config is None:
        return stock
    planned = is_planned(vllm_config.model_config)
    if planned and not vllm_config.parallel_config.enable_elastic_ep:
        _agree(mode, vllm_config.parallel_config.disable_custom_all_reduce)
    if mode is AllReduceMode.OFF or (mode is AllReduceMode.AUTO and not planned):
        return stock
    if obstacle := _obstacle(stock, vllm_config.parallel_config, mode):
        logger.info("DS4 all-reduce is off: %s", obstacle)
        return stock
    require(POINTS)
    return _COMMUNICATORS[stock]


@cache
def _agree(mode: AllReduceMode, disabled: bool) -> None:
    """Ranks that built different communicators would wait for each other for ever."""
    from torch.distributed import all_gather_object
    from vllm.distributed import get_world_group

    world = get_world_group()
    votes: list[Any] = [None] * world.world_size
    wanted = mode is AllReduceMode.ON or (mode is AllReduceMode.AUTO and not disabled)
    all_gather_object(votes, "on" if wanted else "off", group=world.cpu_group)
    if len(set(votes)) > 1:
        raise BadInputError(f"DS4_ALLREDUCE differs between ranks {votes}; set it on every node")


def _obstacle(stock: str, parallel_config: Any, mode: AllReduceMode) -> str | None:
    from vllm import envs
    from vllm.platforms import current_platform

    if stock not in _COMMUNICATORS or current_platform.is_rocm():
        return "it runs on NVIDIA GPUs and on CPUs"
    if envs.VLLM_BATCH_INVARIANT:
        return "routing by size would make sums depend on the batch"
    if parallel_config.use_ubatching:
        return "micro-batches reduce from two threads"
    if parallel_config.enable_elastic_ep:
        return "elastic expert parallelism rebuilds its groups"
    if mode is AllReduceMode.AUTO and parallel_config.disable_custom_all_reduce:
        return "custom all-reduce is disabled in vLLM (DS4_ALLREDUCE=on overrides that)"
    return None


START_HOOKS = (
    Hook(
        "vllm.platforms:current_platform.get_device_communicator_cls",
        wrapper=_communicator,
        reason="only a platform names the communicator, and a platform plugin replaces CUDA's",
        until="vLLM has a registry of all-reduce backends",
    ),
)
