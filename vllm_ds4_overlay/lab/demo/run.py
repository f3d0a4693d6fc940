"""The demo, from an empty folder to a verdict."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.session import Scratch
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo import one_gpu
from vllm_ds4_overlay.lab.demo.server import (
    COUNTING_ENV,
    COUNTING_FLAGS,
    ONLY_THE_SIMULATOR,
    STOCK_TOLERANCE,
    errors_against,
    launch,
    random_prompt,
)
from vllm_ds4_overlay.models.base import Architecture

_PROMPT_LENGTHS = (12, 40)
_SIZES_OF_VLLMS_ALL_REDUCE = (2, 4, 8)  # Here the demo asks for ours, which is not the default.


def speculative_flags(draft: Draft, **options: object) -> list[str]:
    config = {"method": draft, "num_speculative_tokens": draft.usual_tokens, **options}
    return ["--speculative-config", json.dumps(config)]


@dataclass(frozen=True)
class Demo:
    architecture: Architecture
    tp: int
    draft: Draft | None
    progress: Callable[[str], None]

    def run(self, chip: str | None) -> bool:
        """Says whether the answers are right. With no `chip` to simulate, the GPU is real."""
        if chip:
            print(
                f"The weights are random and the GPUs ({self.tp} x {chip}) are simulated on this "
                "CPU.\nThis checks the sharding through real vLLM. It says nothing about speed.",
                flush=True,
            )
            config = self.architecture.MINIATURE.tiny_config(self.draft)
            check = partial(self._on_the_simulator, chip)
        else:
            print(
                f"The weights are random. The kernels are real, with {self.tp} ranks on one "
                f"{one_gpu.first_gpu()}.\nThis checks the sharding on them. It says nothing about "
                "speed, or about links between GPUs.",
                flush=True,
            )
            config = one_gpu.config(self.draft, **one_gpu.FLASH_WIDTHS)
            check = partial(self._on_one_gpu)
        with Scratch.open() as scratch:
            self.progress(f"Writing a tiny {self.architecture.NAME} checkpoint")
            write_checkpoint(scratch.folder, config)
            flags = speculative_flags(self.draft) if self.draft else []
            return check(scratch.folder, self.architecture.from_config(config).vocab_size, flags)

    def _on_the_simulator(self, chip: str, checkpoint: Path, vocab: int, flags: list[str]) -> bool:
        tp, env = self.tp, dict(COUNTING_ENV)
        if tp in _SIZES_OF_VLLMS_ALL_REDUCE:
            env[Variable.ALLREDUCE] = "on"
        self.progress(f"Starting vllm serve --tensor-parallel-size {tp} on loopback")
        with launch(checkpoint, tp, chip, [*COUNTING_FLAGS, *flags], env) as server:
            # transformers takes seconds to import, which the server's start hides.
            from vllm_ds4_overlay.lab.demo.oracle import TOLERANCE, Oracle

            oracle = Oracle(checkpoint) if self.architecture.MINIATURE.in_transformers else None
            server.wait_until_ready()
            server.show_plan()
            self.progress(f"Sending {len(_PROMPT_LENGTHS)} requests at once")
            prompts = [random_prompt(length, vocab) for length in _PROMPT_LENGTHS]
            requests = (partial(server.complete, prompt, one_gpu.NEW_TOKENS) for prompt in prompts)
            with server.require_our_all_reduce() if tp > 1 else nullcontext():
                completions = one_gpu.side_by_side(*requests)
            self.progress("Stopping the server")
        if oracle:
            reference, limit = "transformers", TOLERANCE
            errors = [oracle.errors(completion) for completion in completions]
        else:
            self.progress("Sending the same requests to stock vLLM on one rank")
            reference, limit = "stock vLLM", STOCK_TOLERANCE
            with launch(checkpoint, 1, chip, env=ONLY_THE_SIMULATOR) as stock:
                stock.wait_until_ready()
                errors = [errors_against(stock.complete, completion) for completion in completions]
        print(f"\nrms log-probability error against {reference}, for each new token:")
        for length, steps in zip(_PROMPT_LENGTHS, errors, strict=True):
            print(f"  prompt of {length}:", *(f"{error:.3f}" for error in steps))
        worst = max(map(max, errors))
        passed = worst < limit
        verdict = "PASS: agrees with" if passed else "FAIL: differs from"
        print(f"\n{verdict} {reference} at TP {tp} (worst {worst:.3f}, limit {limit})")
        return passed

    def _on_one_gpu(self, checkpoint: Path, vocab: int, flags: list[str]) -> bool:
        tp = self.tp
        self.progress(f"Asking stock vLLM and TP {tp}; a first start compiles kernels for minutes")
        with (
            one_gpu.stock_server(checkpoint) as stock_server,
            one_gpu.sharing_server(checkpoint, tp, flags) as server,
        ):
            stock, answers = one_gpu.side_by_side(
                partial(one_gpu.ask, stock_server, 1, vocab),
                partial(one_gpu.ask, server, tp, vocab, show_plan=True),
            )
        self.progress("Running transformers on the CPU")
        from vllm_ds4_overlay.lab.demo.oracle import Oracle

        verdict, long_passed = one_gpu.compare(Oracle(checkpoint).errors, stock, answers, tp)
        return verdict.passed and long_passed
