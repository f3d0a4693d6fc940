"""Moved to plan.py."""

from vllm_ds4_overlay.sharding.plan import ExpertLayout, Layout, choose_layout

__all__ = ["ExpertLayout", "Layout", "choose_layout"]
