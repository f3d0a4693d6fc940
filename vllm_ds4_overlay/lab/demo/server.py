"""A `vllm serve` of the tiny checkpoint on loopback, which leaves nothing behind."""

import contextlib
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.log import as_paragraph, plugin_lines
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.lab.local_server import LOOPBACK, VLLM, LocalServer, free_port

MODEL_NAME = "tiny"
# A server with these can say who carried its all-reduces. The variable opens `/collective_rpc`.
COUNTING_FLAGS = ("--worker-extension-cls", "vllm_ds4_overlay.plugin.communicator.CallCounter")
COUNTING_ENV = {"VLLM_SERVER_DEV_MODE": "1"}
# These make a server stock vLLM, the reference for an architecture that transformers lacks.
ONLY_THE_SIMULATOR = {"VLLM_PLUGINS": "ds4_sim"}
STOCK_TOLERANCE = 0.04  # Both sides round to bf16 and to the FP8 cache, but in other places.


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # for each step, by token id
    cached_tokens: int

    def errors(self, expected: Sequence[Mapping[int, float]]) -> list[float]:
        """For each step, the rms error of the log-probabilities over the whole vocabulary."""
        ids, errors = range(len(expected[0])), []
        for steps in zip(self.logprobs, expected, strict=True):
            if any(step.keys() != set(ids) for step in steps):
                raise Ds4Error(f"the server reported other token ids than 0 to {ids[-1]}")
            errors.append(math.dist(*([step[token] for token in ids] for step in steps)))
        return [math.inf if math.isnan(error) else error / math.sqrt(len(ids)) for error in errors]


def errors_against(
    complete: Callable[[list[int], int], Completion], completion: Completion
) -> list[float]:
    """For each step. Where the reference chooses another token, it starts again after ours."""
    tokens, steps = completion.tokens, list[dict[int, float]]()
    while (done := len(steps)) < len(tokens):
        theirs = complete(completion.prompt + tokens[:done], len(tokens) - done)
        for ours, token, step in zip(tokens[done:], theirs.tokens, theirs.logprobs, strict=True):
            steps.append(step)
            if token != ours:
                break
    return completion.errors(steps)


class Server(LocalServer):
    def complete(self, prompt: list[int], tokens: int, **sampling: Any) -> Completion:
        """Greedy unless told otherwise, with the log-probability of every token at every step."""
        request = {
            "model": MODEL_NAME,
            "prompt": prompt,
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": -1,
            "return_tokens_as_token_ids": True,
        }
        try:
            reply = self.client.post("/v1/completions", json=request | sampling)
            body = reply.raise_for_status().json()
        except httpx.HTTPStatusError as error:
            raise Ds4Error(f"a request failed: {error.response.text}") from error
        except httpx.TransportError as error:
            raise Ds4Error(f"a request failed ({error!r}): {self.first_error()}") from error
        report = body["choices"][0]["logprobs"]
        return Completion(
            prompt,
            [_token_id(token) for token in report["tokens"]],
            [{_token_id(t): p for t, p in step.items()} for step in report["top_logprobs"]],
            (body["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0),
        )

    def show_plan(self) -> None:
        """Prints what the workers really did, from their log."""
        lines = plugin_lines(self.log())
        for line in lines:
            print(f"\n{as_paragraph(line)}")
        if not any(line.startswith("plan") for line in lines):
            print("\nThis size divides the model, so vLLM runs its own model code.")
        print(flush=True)

    @contextlib.contextmanager
    def require_our_all_reduce(self) -> Iterator[None]:
        """Goes round requests, and raises unless our kernel carried their all-reduces on all ranks.

        The server needs `COUNTING_FLAGS` and `COUNTING_ENV`. Large sums are the fallback's by
        design, so it may have some, but fewer than the kernel.
        """
        before = self._all_reduce_calls()
        yield
        for rank, (old, new) in enumerate(zip(before, self._all_reduce_calls(), strict=True)):
            kernel, fallback = (new[name] - old[name] for name in ("kernel", "fallback"))
            if kernel <= fallback:
                said = [line for line in plugin_lines(self.log()) if line.startswith("all-reduce")]
                raise Ds4Error(
                    f"our kernel carried {kernel} of the all-reduces on rank {rank}, so this run "
                    f"does not test it: {'; '.join(said) or 'it is turned off'}"
                )
        print(f"Our kernel carried {kernel} all-reduces on a rank, and vLLM's {fallback}.")

    def _all_reduce_calls(self) -> list[dict[str, int]]:
        try:
            reply = self.client.post("/collective_rpc", json={"method": "all_reduce_calls"})
            by_rank = reply.raise_for_status().json()["results"]
        except httpx.HTTPError as error:
            raise Ds4Error(f"the server stopped answering: {self.first_error()}") from error
        return [calls or {"kernel": 0, "fallback": 0} for calls in by_rank]


def _token_id(text: str) -> int:
    return int(text.removeprefix("token_id:"))


def random_prompt(length: int, vocab: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(vocab), k=length)


@contextlib.contextmanager
def launch(
    checkpoint: Path, tp: int, chip: str, flags: Sequence[str] = (), env: Mapping[str, str] = {}
) -> Iterator[Server]:
    """Yields at once, while the server starts. With no `chip` to simulate, the GPU is real."""
    port = free_port()
    command = [
        *(*VLLM, "serve", str(checkpoint)),
        *("--tensor-parallel-size", str(tp), "--host", "127.0.0.1", "--port", str(port)),
        *("--served-model-name", MODEL_NAME, "--max-logprobs", "-1", "--max-num-seqs", "4"),
        *("--enable-prompt-tokens-details", *flags),
    ]
    with Server.start(
        command, {**os.environ, **LOOPBACK, Variable.SIM: chip, **env}, port
    ) as server:
        yield server
