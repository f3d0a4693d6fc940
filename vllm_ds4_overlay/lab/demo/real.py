"""The demo on real kernels, from an empty folder to a verdict."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo import one_gpu
from vllm_ds4_overlay.lab.demo.run import show_plan, speculative_flags


def run_real(tp: int, draft: Draft | None, progress: Callable[[str], None]) -> bool:
    print(
        f"The weights are random. The kernels are real, with {tp} ranks on one "
        f"{one_gpu.first_gpu()}.\nThis checks the sharding on them. It says nothing about speed, "
        "or about links between GPUs.",
        flush=True,
    )
    config = one_gpu.config(draft, **one_gpu.FLASH_WIDTHS)
    with tempfile.TemporaryDirectory(prefix="ds4-tiny-") as folder:
        checkpoint, vocab = Path(folder), config["vocab_size"]
        progress("Writing a small DeepSeek V4 checkpoint")
        write_checkpoint(checkpoint, config)
        progress(f"Asking stock vLLM and TP {tp}; a first start compiles kernels for minutes")
        flags = speculative_flags(draft) if draft else ()
        with (
            one_gpu.stock_server(checkpoint) as stock_server,
            one_gpu.sharing_server(checkpoint, tp, flags) as server,
        ):
            stock, answers = one_gpu.side_by_side(
                partial(one_gpu.ask, stock_server, 1, vocab),
                partial(one_gpu.ask, server, tp, vocab),
            )
            show_plan(server)
        progress("Running transformers on the CPU")
        from vllm_ds4_overlay.lab.demo.oracle import Oracle

        verdict, long_passed = one_gpu.compare(Oracle(checkpoint), stock, answers, tp)
    return verdict.passed and long_passed
