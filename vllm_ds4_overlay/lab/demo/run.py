"""The simulated demo, from an empty folder to a verdict."""

import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.log import as_paragraph, plugin_lines
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo import stock
from vllm_ds4_overlay.lab.demo.server import (
    COUNTING_ENV,
    COUNTING_FLAGS,
    Completion,
    Server,
    launch,
    random_prompt,
)
from vllm_ds4_overlay.models import DEFAULT_ARCHITECTURE
from vllm_ds4_overlay.models.base import Architecture

_PROMPT_LENGTHS = (12, 40)
_NEW_TOKENS = 8
_SIZES_OF_VLLMS_ALL_REDUCE = (2, 4, 8)  # Here the demo asks for ours, which is not the default.


def speculative_flags(draft: Draft, **options: object) -> list[str]:
    config = {"method": draft, "num_speculative_tokens": draft.usual_tokens, **options}
    return ["--speculative-config", json.dumps(config)]


def run(
    tp: int,
    draft: Draft | None,
    chip: str,
    progress: Callable[[str], None],
    architecture: Architecture = DEFAULT_ARCHITECTURE,
) -> bool:
    config = architecture.tiny_config(draft)
    print(
        f"The weights are random and the GPUs ({tp} x {chip}) are simulated on this CPU.\n"
        "This checks the sharding through real vLLM. It says nothing about speed.",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="ds4-tiny-") as folder, ThreadPoolExecutor() as pool:
        checkpoint = Path(folder)
        progress(f"Writing a tiny {architecture.NAME} checkpoint")
        write_checkpoint(checkpoint, config)
        progress(f"Starting vllm serve --tensor-parallel-size {tp} on loopback")
        flags = [*COUNTING_FLAGS, *(speculative_flags(draft) if draft else ())]
        env = dict(COUNTING_ENV)
        if tp in _SIZES_OF_VLLMS_ALL_REDUCE:
            env[Variable.ALLREDUCE] = "on"
        with launch(checkpoint, tp, chip, flags, env) as server:
            # transformers takes seconds to import, which the server's start hides.
            from vllm_ds4_overlay.lab.demo.oracle import TOLERANCE, Oracle

            oracle = Oracle(checkpoint) if architecture.IN_TRANSFORMERS else None
            server.wait_until_ready()
            show_plan(server)
            progress(f"Sending {len(_PROMPT_LENGTHS)} requests at once")
            ids = architecture.from_config(config).vocab_size
            prompts = [random_prompt(length, ids) for length in _PROMPT_LENGTHS]
            with server.require_our_all_reduce() if tp > 1 else nullcontext():
                completions = list(pool.map(lambda p: server.complete(p, _NEW_TOKENS), prompts))
            progress("Stopping the server")
        if oracle:
            reference, limit = "transformers", TOLERANCE
            errors = [oracle.errors(completion) for completion in completions]
        else:
            progress("Sending the same requests to stock vLLM on one rank")
            reference, limit = "stock vLLM", stock.TOLERANCE
            errors = _errors_against_stock(checkpoint, chip, completions)
    print(f"\nrms log-probability error against {reference}, for each new token:")
    for length, steps in zip(_PROMPT_LENGTHS, errors, strict=True):
        print(f"  prompt of {length}:", *(f"{error:.3f}" for error in steps))
    worst = max(map(max, errors))
    passed = worst < limit
    verdict = "PASS: agrees with" if passed else "FAIL: differs from"
    print(f"\n{verdict} {reference} at TP {tp} (worst {worst:.3f}, limit {limit})")
    return passed


def _errors_against_stock(
    checkpoint: Path, chip: str, completions: list[Completion]
) -> list[list[float]]:
    with launch(checkpoint, 1, chip, env=stock.ONLY_THE_SIMULATOR) as server:
        server.wait_until_ready()
        return [stock.errors_against(server.complete, completion) for completion in completions]


def show_plan(server: Server) -> None:
    """What the workers really did, from their log."""
    lines = plugin_lines(server.log())
    for line in lines:
        print(f"\n{as_paragraph(line)}")
    if not any(line.startswith("plan") for line in lines):
        print("\nThis size divides the model, so vLLM runs its own model code.")
    print(flush=True)
