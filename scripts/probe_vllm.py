"""The checks of `scripts/try-vllm`, run by the Python of the environment that is on trial.

Each returns what is wrong. None needs the simulator's kernels, which break in ways of their own.
"""

import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from vllm_ds4_overlay.plugin.hooks import VllmChangedError
from vllm_ds4_overlay.policy import vllm_release


def supported() -> list[str]:
    return [] if vllm_release.is_supported(version("vllm")) else ["this is another release"]


def adopt() -> list[str]:
    """Has the installed copy of the package support this release."""
    path, minor = Path(vllm_release.__file__), ".".join(version("vllm").split(".")[:2])
    if not path.is_relative_to(sys.prefix):
        return [f"{path} is not a copy in this environment"]
    text = path.read_text().replace(f'"{vllm_release.SUPPORTED}"', f'"{minor}"')
    path.unlink()  # it may be a link into uv's cache
    path.write_text(text)
    return []


def hooks() -> list[str]:
    from vllm_ds4_overlay.plugin.inventory import all_problems

    return all_problems()


def refused() -> list[str]:
    """The front end makes the config; a worker then calls the registered model class."""
    from vllm.model_executor.model_loader.utils import get_model_architecture

    try:
        config = _serve_config(tp=3)
        model_class, _ = get_model_architecture(config.model_config)
        model_class(vllm_config=config)
    except VllmChangedError as error:
        print(f"The message: {error}")
        return []
    return ["the model was built"]


def unaffected() -> list[str]:
    from vllm_ds4_overlay.plugin.config import is_planned

    planned = is_planned(_serve_config(tp=2).model_config)
    return ["the plugin changed a config that divides"] if planned else []


def _serve_config(tp: int):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
    from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), tiny_config())
        return AsyncEngineArgs(model=folder, tensor_parallel_size=tp).create_engine_config()


if __name__ == "__main__":
    checks = (supported, adopt, hooks, refused, unaffected)
    check = {one.__name__: one for one in checks}[sys.argv[1]]
    if check is not hooks:
        os.environ["DS4_SIM"] = "sm120"  # for its platform: vLLM makes no config without a device
    sys.exit("\n".join(check()) or 0)
