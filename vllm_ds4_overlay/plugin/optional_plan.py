"""Gives the plan to a size that divides, where vLLM would pad the experts and nothing is lost."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.models import find_model
from vllm_ds4_overlay.plugin import config
from vllm_ds4_overlay.policy.planned import judge_dividing_size
from vllm_ds4_overlay.policy.request import LaunchRequest

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def plan_if_smaller(vllm_config: VllmConfig, request: LaunchRequest) -> None:
    """Once, on the finished config. Any launch that the plan would refuse stays vLLM's own."""
    if config.is_planned(vllm_config.model_config) or not (model := find_model(request.config)):
        return
    obstacle = _obstacle(vllm_config, request)
    is_planned, why_not = judge_dividing_size(request, model, config.asked_layout(), obstacle)
    if why_not:
        logger.info("DS4 keeps vLLM's padded experts: %s", why_not)
    if is_planned:
        for model_config in filter(None, (vllm_config.model_config, config.draft_of(vllm_config))):
            config.pad(model_config, vllm_config.parallel_config, needed=False)


def _obstacle(vllm_config: VllmConfig, request: LaunchRequest) -> str | None:
    """Of those that only vLLM's config shows."""
    multimodal = vllm_config.model_config.multimodal_config
    if vllm_config.model_config.enable_sleep_mode:
        return "sleep mode may reload the weights"
    if multimodal and multimodal.mm_encoder_only:
        return "there is no language model"
    if config.draft_of(vllm_config) and not request.draft:
        return "the draft comes from another checkpoint"
    return None
