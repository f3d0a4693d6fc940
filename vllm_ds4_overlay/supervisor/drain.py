from vllm_ds4_overlay.supervisor.policy import Drain  # noqa: F401
