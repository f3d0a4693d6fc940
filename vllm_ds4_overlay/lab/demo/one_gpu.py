"""Servers on real kernels with all ranks on one GPU, and the rule that judges their answers."""

import json
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.backends import attention_on
from vllm_ds4_overlay.lab.demo import long_prompt
from vllm_ds4_overlay.lab.demo.server import COUNTING_ENV, Completion, Server, launch, random_prompt
from vllm_ds4_overlay.models import DEFAULT_ARCHITECTURE

# Real kernels are built for Flash's own widths.
FLASH_WIDTHS = {"hidden_size": 4096, "q_lora_rank": 1024, "o_lora_rank": 1024, "index_n_heads": 64}
PROMPT_LENGTHS = (12, 40, 300)  # The last one fills the sliding window and takes two batches.
NEW_TOKENS = 8
_PATIENCE_S = 3600  # Kernels are compiled on first use, at the start or during a request.

# vLLM wants this share free for each rank, though the cache's size is given.
GPU_SHARE = 0.02
# With these two, vLLM compiles only the kernels that it launches.
KERNEL_CONFIG = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}
ENV = {
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It takes long to compile, and the requests are greedy.
    "VLLM_ENGINE_READY_TIMEOUT_S": str(_PATIENCE_S),
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(_PATIENCE_S),
}
_FLAGS = (
    *("--distributed-executor-backend", "mp", "--no-numa-bind", "--max-num-batched-tokens", "256"),
    *("--gpu-memory-utilization", str(GPU_SHARE), "--kv-cache-memory-bytes", str(512 * MIB)),
    *("--kernel-config", json.dumps(KERNEL_CONFIG), *long_prompt.FLAGS),
)
_SHARING_FLAGS = (
    *("--worker-cls", "vllm_ds4_overlay.lab.demo.one_gpu_worker.OneGpuWorker"),
    "--disable-custom-all-reduce",
)
_SHARING_ENV: dict[str, str] = {
    **COUNTING_ENV,
    Variable.SPLIT_INDEXER: "1",
    # vLLM's own all-reduces need a GPU for each rank. NCCL joins the ranks over loopback.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    # Timings mean nothing while ranks take turns, so every decode step is sent to our kernel.
    Variable.ALLREDUCE: "on",
    Variable.ALLREDUCE_MIN_SIZE: "0",
    Variable.ALLREDUCE_MAX_SIZE: "256KB",
    Variable.ALLREDUCE_SELFTEST_TIMEOUT: "120",
    Variable.ALLREDUCE_CONNECT_TIMEOUT: "900",
    Variable.ALLREDUCE_TIMEOUT: str(_PATIENCE_S),
}


def first_gpu() -> str:
    """Its name. It is a `BadInputError` if there is none that has DeepSeek V4's kernels."""
    instead = "without --real, the demo needs no GPU"
    if not torch.cuda.is_available():
        raise BadInputError(f"--real needs an NVIDIA GPU, and torch finds none; {instead}")
    gpu = torch.cuda.get_device_properties(0)
    if not attention_on((gpu.major, gpu.minor)):
        raise BadInputError(
            f"DeepSeek V4 needs Ampere or a later chip, not the {gpu.name}; {instead}"
        )
    return gpu.name


def config(draft: Draft | None, **sizes: Any) -> dict[str, Any]:
    """The tiny checkpoint's, with room for the long prompt."""
    tiny = DEFAULT_ARCHITECTURE.MINIATURE.tiny_config(draft or Draft.MTP, **sizes)
    tiny["max_position_embeddings"] *= 2
    tiny["rope_scaling"]["original_max_position_embeddings"] *= 2
    return tiny


def stock_server(checkpoint: Path) -> AbstractContextManager[Server]:
    """Starts vLLM at TP1, where the plugin leaves the model to vLLM's own classes."""
    return launch(checkpoint, 1, "", _FLAGS, ENV)


def sharing_server(
    checkpoint: Path, tp: int, flags: Sequence[str] = (), env: Mapping[str, str] = {}
) -> AbstractContextManager[Server]:
    flags = (*_FLAGS, *_SHARING_FLAGS, *flags)
    return launch(checkpoint, tp, "", flags, {**ENV, **_SHARING_ENV, **env})


@dataclass(frozen=True)
class Answers:
    short: list[Completion | None]  # None for a request that fails, as it does after a NaN
    long: long_prompt.Answer


def ask(server: Server, tp: int, vocab: int, show_plan: bool = False) -> Answers:
    """Waits for the server, and sends the long prompt and then the short ones together."""

    def complete(length: int) -> Completion | None:
        try:
            return server.complete(random_prompt(length, vocab), NEW_TOKENS)
        except Ds4Error as error:
            print(f"prompt of {length}: {error}", file=sys.stderr, flush=True)
            return None

    server.client.timeout = _PATIENCE_S
    server.wait_until_ready(_PATIENCE_S)
    if show_plan:
        server.show_plan()
    long = long_prompt.ask(server, vocab)  # Most of its all-reduces are too large for our kernel.
    with server.require_our_all_reduce() if tp > 1 else nullcontext():
        short = side_by_side(*(partial(complete, length) for length in PROMPT_LENGTHS))
    if not server.is_ready():
        raise Ds4Error(f"the server at TP {tp} died on a request: {server.first_error()}")
    return Answers(short, long)


def side_by_side[T](*requests: Callable[[], T]) -> list[T]:
    """After an error or Ctrl-C, the other requests end when their server is stopped."""
    pool = ThreadPoolExecutor(len(requests))
    try:
        return list(pool.map(operator.call, requests))
    finally:
        pool.shutdown(wait=False)


def compare(
    errors_of: Callable[[Completion], list[float]], stock: Answers, answers: Answers, tp: int
) -> tuple["Verdict", bool]:
    """Prints the errors. Returns the short prompts' verdict, and whether the long one passed."""
    print("rms log-probability error against transformers, for each new token:")
    means = []
    for name, each in ((f"TP {tp}", answers), ("stock", stock)):
        errors = [errors_of(answer) if answer else [math.inf] for answer in each.short]
        for length, steps in zip(PROMPT_LENGTHS, errors, strict=True):
            print(f"  {name:5} prompt of {length:3}:", *(f"{error:.3f}" for error in steps))
        means.append(fmean(map(fmean, errors)))
    verdict = Verdict(*means)
    long_passed, line = long_prompt.judge(answers.long, stock.long, tp, verdict.limit)
    print(f"\n{verdict.describe(tp)}\n{line}", flush=True)
    return verdict, long_passed


@dataclass(frozen=True)
class Verdict:
    """Mean errors against transformers. Real kernels round activations to FP8, so stock vLLM
    sets the floor. The mean tells a fault from that noise, and the worst step does not.
    """

    error: float
    stock_error: float

    MARGIN = 1.2  # On an H200, right launches reached 1.04 times stock's, and a small fault 1.56.
    STOCK_CEILING = 0.13  # Above this noise, that fault would hide within the margin.

    @property
    def limit(self) -> float:
        return self.MARGIN * self.stock_error

    @property
    def passed(self) -> bool:
        return self.stock_error < self.STOCK_CEILING and self.error <= self.limit

    def describe(self, tp: int) -> str:
        if not self.stock_error < self.STOCK_CEILING:
            return (
                f"FAIL: stock vLLM itself differs from transformers on this GPU (mean "
                f"{self.stock_error:.3f}, limit {self.STOCK_CEILING}), so TP {tp} cannot be judged"
            )
        words = "PASS: TP {} is as close to" if self.passed else "FAIL: TP {} is further from"
        return (
            f"{words.format(tp)} transformers {'as' if self.passed else 'than'} stock vLLM "
            f"(mean {self.error:.3f}, stock {self.stock_error:.3f}, limit {self.limit:.3f})"
        )
