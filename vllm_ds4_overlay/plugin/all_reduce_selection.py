"""Decides whether a launch may use P2P and gets our all-reduce, and names the communicator."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.p2p import p2p_objection
from vllm_ds4_overlay.plugin import deadlines
from vllm_ds4_overlay.plugin.config import architecture_of, depends_on_plan, is_planned
from vllm_ds4_overlay.plugin.hooks import Hooks, VllmChangedError, apply_all, problems
from vllm_ds4_overlay.policy.all_reduce import wants_our_all_reduce

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

_STOCK = "vllm.distributed.device_communicators"
_OURS = "vllm_ds4_overlay.plugin.communicator"
_COMMUNICATORS = {
    f"{_STOCK}.cuda_communicator.CudaCommunicator": f"{_OURS}.RoutedCudaCommunicator",
    f"{_STOCK}.cpu_communicator.CpuCommunicator": f"{_OURS}.RoutedCpuCommunicator",
}
_p2p_is_off: dict[object, bool] = {}  # by vLLM's group of all workers
HOOKS = Hooks(until="vLLM has a registry of all-reduce backends")


@HOOKS.wrap(
    "vllm.platforms:current_platform.get_device_communicator_cls",
    reason="only a platform names the communicator, and a platform plugin replaces CUDA's",
)
def _communicator(original: Callable[[], str]) -> str:
    """`forced` is what DS4_ALLREDUCE says, and None for `auto`."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.distributed import get_world_group
    from vllm.platforms import current_platform

    stock, vllm_config = original(), get_current_vllm_config_or_none()
    forced = Variable.ALLREDUCE.switch()
    if vllm_config is None or vllm_config.model_config is None:
        return stock
    model_config = vllm_config.model_config
    if not forced and not architecture_of(model_config):
        return stock
    p2p_is_off = _prepare_worker(vllm_config, forced)
    found = current_platform.get_device_capability()
    chip, needs_plan = found and (found.major, found.minor), depends_on_plan(model_config)
    if not wants_our_all_reduce(forced, needs_plan=needs_plan, p2p_is_off=p2p_is_off, chip=chip):
        return stock
    if obstacle := _obstacle(stock, vllm_config.parallel_config, forced):
        if get_world_group().rank_in_group == 0:
            _say_off(obstacle)
        return stock
    return _COMMUNICATORS[stock]


@cache  # vLLM asks once for each of its groups
def _say_off(obstacle: str) -> None:
    logger.warning("DS4 all-reduce is off: %s", obstacle)


def _prepare_worker(vllm_config: VllmConfig, forced: bool | None) -> bool:
    """Collective over all workers, before their first communicator. True if P2P is off."""
    if found := problems(deadlines.HOOKS):
        needed = forced or is_planned(vllm_config.model_config)
        if needed or p2p_objection(os.environ, ()):
            raise VllmChangedError(found)
        return False
    from vllm.distributed import get_world_group
    from vllm.platforms import current_platform

    from vllm_ds4_overlay.plugin import peer_access
    from vllm_ds4_overlay.transport.bootstrap import GlooGroup

    world, parallel_config = get_world_group(), vllm_config.parallel_config
    if world in _p2p_is_off:
        return _p2p_is_off[world]
    apply_all(deadlines.HOOKS)
    if parallel_config.enable_elastic_ep:  # Its ranks come and go, so each decides alone.
        names = [current_platform.get_device_name()] * world.world_size
        objection = p2p_objection(os.environ, names)
    else:
        wanted = forced or (forced is None and not parallel_config.disable_custom_all_reduce)
        with deadlines.deadline("checking the links between the GPUs"):
            Variable.ALLREDUCE.check_same(
                GlooGroup(world.cpu_group).gather("on" if wanted else "off")
            )
            # At a size that divides, each node has decided from its own cards and variables.
            planned = is_planned(vllm_config.model_config)
            Variable.LAYOUT.check_same(
                GlooGroup(world.cpu_group).gather("the plan's" if planned else "vLLM's")
            )
            self_test = wanted and not current_platform.is_rocm()
            objection = peer_access.find_objection(world.cpu_group, world.device, self_test)
    if objection:
        peer_access.turn_off(vllm_config, objection)
    return _p2p_is_off.setdefault(world, bool(objection))


def _obstacle(stock: str, parallel_config: ParallelConfig, forced: bool | None) -> str | None:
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
    if forced is None and parallel_config.disable_custom_all_reduce:
        return "custom all-reduce is disabled in vLLM (DS4_ALLREDUCE=on overrides that)"
    return None
