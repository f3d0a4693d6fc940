"""The checks of `scripts/try-vllm`, run by the Python of the environment that is on trial.

Each returns what is wrong. None needs the simulator's kernels, which break in ways of their own.
"""

import os
import sys
import tempfile
from pathlib import Path

from vllm_ds4_overlay.plugin.config import is_planned
from vllm_ds4_overlay.plugin.hooks import VllmChangedError
from vllm_ds4_overlay.plugin.inventory import all_problems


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
    check = {"hooks": all_problems, "refused": refused, "unaffected": unaffected}[sys.argv[1]]
    if check is not all_problems:
        os.environ["DS4_SIM"] = "sm120"  # for its platform: vLLM makes no config without a device
    sys.exit("\n".join(check()) or 0)
