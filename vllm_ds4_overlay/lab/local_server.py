"""A short-lived `vllm serve` on loopback, which leaves no process or file behind."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.session import Scratch
from vllm_ds4_overlay.launch.first_error import first_error
from vllm_ds4_overlay.launch.program import VLLM_MODULE

VLLM = (sys.executable, "-m", VLLM_MODULE)
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # The plan and the size of the KV cache are read from the log.
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_LEVEL": "INFO",
}
_PATIENCE_S = 600


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass(frozen=True)
class LocalServer:
    process: subprocess.Popen[bytes]
    client: httpx.Client
    log_path: Path

    @classmethod
    @contextlib.contextmanager
    def start(cls, command: Sequence[str], env: Mapping[str, str], port: int) -> Iterator[Self]:
        """Starts the server and yields at once, so that the caller can work while it starts."""
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(Scratch.open())
            log_path = scratch.folder / "serve.log"
            log = stack.enter_context(log_path.open("wb"))
            process = stack.enter_context(scratch.run(command, env, log))
            url = f"http://127.0.0.1:{port}"
            client = httpx.Client(base_url=url, timeout=_PATIENCE_S, trust_env=False)
            yield cls(process, stack.enter_context(client), log_path)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def is_ready(self) -> bool:
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False

    def wait_until_ready(self, patience_s: float = _PATIENCE_S) -> None:
        deadline = time.monotonic() + patience_s
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.is_ready():
                return
            time.sleep(0.1)
        raise Ds4Error(f"vllm serve did not start: {self.first_error()}")

    def first_error(self) -> str:
        log = self.log()
        found = first_error(log)
        return found.message if found else (log.splitlines() or ["it printed nothing"])[-1]
