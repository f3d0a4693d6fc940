"""Gives the plan to a size that divides, where vLLM would pad the experts and nothing is lost."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.hardware.backends import find_backend, moe_backend_on
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.plugin import config
from vllm_ds4_overlay.policy.refusals import check_loading
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.layout import Layout

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def plan_if_smaller(vllm_config: VllmConfig, request: LaunchRequest) -> None:
    """Once, on the finished config. Any launch that the plan would refuse stays vLLM's own."""
    if config.is_planned(vllm_config.model_config) or not (request.nvidia and request.chip):
        return
    try:
        model = read_model(request.config)
    except BadInputError:
        return
    backend = find_backend(moe_backend_on(request.chip, request.moe_backend))
    if not model.gains_from_plan(request.parallel.tp, backend, request.chip):
        return
    if why := _obstacle(vllm_config, request, model):
        logger.info("DS4 keeps vLLM's padded experts: %s", why)
        return
    for model_config in filter(None, (vllm_config.model_config, config.draft_of(vllm_config))):
        config.pad(model_config, vllm_config.parallel_config, needed=False)


def _obstacle(vllm_config: VllmConfig, request: LaunchRequest, model: Model) -> str | None:
    multimodal = vllm_config.model_config.multimodal_config
    if config.asked_layout() is Layout.PADDED:
        return "DS4_LAYOUT says so"
    if vllm_config.model_config.enable_sleep_mode:
        return "sleep mode may reload the weights"
    if multimodal and multimodal.mm_encoder_only:
        return "there is no language model"
    if config.draft_of(vllm_config) and not request.draft:
        return "the draft comes from another checkpoint"
    try:
        request.check_plannable(type(model))
        check_loading(request)
    except BadInputError as error:
        return str(error).partition(". ")[0]
    return None
