"""A launch on a null GPU: vLLM's real CUDA code, with no GPU, no weights and no numbers."""

PLUGIN = "ds4_rehearsal"


def register() -> None:
    """The `vllm.general_plugins` entry point.

    No variable or flag switches the waivers on. They apply only in a process whose CUDA library is
    the null GPU, and such a process cannot reach a real one.
    """
    import ctypes

    if hasattr(ctypes.CDLL(None), "ds4_null_gpu_work"):
        from vllm_ds4_overlay.lab.rehearsal.inside.install import install

        install()
