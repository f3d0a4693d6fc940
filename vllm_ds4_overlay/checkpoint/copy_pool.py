"""Moved to slicing.py."""

from vllm_ds4_overlay.checkpoint.slicing import Job, copy_pool

__all__ = ["Job", "copy_pool"]
