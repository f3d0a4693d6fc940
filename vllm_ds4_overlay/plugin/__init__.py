"""The `vllm.general_plugins` entry point."""


def register() -> None:
    # vLLM only logs a plugin that fails to import, so the imports wait until it calls us.
    from vllm_ds4_overlay.plugin.install import install

    install()
