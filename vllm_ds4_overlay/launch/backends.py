"""Goes once its callers import hardware.backends."""

from vllm_ds4_overlay.hardware.backends import read_backend as read_backend
