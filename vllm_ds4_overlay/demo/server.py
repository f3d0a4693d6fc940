"""A `vllm serve` on loopback under the simulator, which leaves nothing behind."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from vllm_ds4_overlay.errors import Ds4Error

MODEL_NAME = "tiny"
_PATIENCE_S = 600
_ERROR = re.compile(r"(?:^|[\])] )((?:[\w.]*(?:Error|Exception)|.* error): .*)")
_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # for each step, by token id
    cached_tokens: int


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    client: httpx.Client
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return
            time.sleep(0.1)
        raise Ds4Error(f"vllm serve did not start: {self.first_error()}")

    def first_error(self) -> str:
        """The earliest exception is the cause; the later ones only report it."""
        lines = self.log().splitlines() or ["it printed nothing"]
        return next((match[1] for line in lines if (match := _ERROR.search(line))), lines[-1])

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


def _token_id(text: str) -> int:
    return int(text.removeprefix("token_id:"))


def random_prompt(length: int, vocab: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(vocab), k=length)


@contextlib.contextmanager
def launch(
    checkpoint: Path, tp: int, chip: str, flags: Sequence[str] = (), env: Mapping[str, str] = {}
) -> Iterator[Server]:
    """Yields at once, so that the caller can do other work while the server starts."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(checkpoint)),
        *("--tensor-parallel-size", str(tp), "--host", "127.0.0.1", "--port", str(port)),
        *("--served-model-name", MODEL_NAME, "--max-logprobs", "-1", "--max-num-seqs", "4"),
        *("--enable-prompt-tokens-details", *flags),
    ]
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ds4-"))
        log_path = Path(scratch, "serve.log")
        process = subprocess.Popen(
            command,
            env={**os.environ, **_LOOPBACK, "DS4_SIM": chip, "TMPDIR": scratch, **env},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log_path.open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(stop_session, process)
        url = f"http://127.0.0.1:{port}"
        client = httpx.Client(base_url=url, timeout=_PATIENCE_S, trust_env=False)
        yield Server(process, stack.enter_context(client), log_path)


def stop_session(process: subprocess.Popen[bytes]) -> None:
    """Ends the session that we started.

    Python's resource tracker goes last: once the others are gone, it removes their shared memory.
    """
    try:
        for member in _session(process.pid):
            with contextlib.suppress(psutil.Error):
                if "resource_tracker" not in " ".join(member.cmdline()):
                    member.kill()
        deadline = time.monotonic() + 10
        while _session(process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _session(leader: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members
