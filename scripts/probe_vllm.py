"""The checks of `scripts/try-vllm`, run by the Python of the environment that is on trial.

Each prints what is wrong and exits 1, or exits 0.
"""

import os
import sys
import tempfile
from pathlib import Path


def hooks() -> list[str]:
    from vllm_ds4_overlay.plugin.inventory import all_problems

    return all_problems()


def unaffected() -> list[str]:
    """The steps of `vllm serve` up to its config, which need none of the simulator's kernels."""
    os.environ["DS4_SIM"] = "sm120"
    from vllm.engine.arg_utils import AsyncEngineArgs

    from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
    from vllm_ds4_overlay.checkpoint.tiny_config import tiny_config
    from vllm_ds4_overlay.plugin.config import is_planned

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), tiny_config())
        config = AsyncEngineArgs(model=folder, tensor_parallel_size=2).create_engine_config()
    return ["the plugin changed a config that divides"] if is_planned(config.model_config) else []


if __name__ == "__main__":
    check = {"hooks": hooks, "unaffected": unaffected}[sys.argv[1]]
    sys.exit("\n".join(check()) or 0)
