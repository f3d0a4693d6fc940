"""The server's log: how it was built, and whether it compiled or restarted while we measured."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.client.bench.result import Rejection, Rule
from vllm_ds4_overlay.client.display import excerpt

_BLOCK_BYTES = MIB
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ARGUMENTS = "non-default args: "
_STARTED = re.compile(rf"{_ARGUMENTS}|Started server process|Initializing a V\d LLM engine")
# The bare word is no sign: vLLM mentions compilation as a guess whenever one step takes a minute.
_COMPILED = re.compile(
    r"JIT compil|Compiling a graph|torch\.compile (takes|took)|Dynamo bytecode transform"
    r"|Triton autotuning for|Autotuning kernel|Capturing CUDA graphs|begins to compile"
    r"|(Building|Loading) JIT ops|(compile|disk|JIT)[ _-]cache[ _-]miss",
    re.IGNORECASE,
)
_MONITOR_ON = "JIT monitor activated"
_OURS = re.compile(r"DS4 (?:plan for the (target|draft), |(?=all-reduce on ))(.*)")
# A list of what is safe to pass on, since the same line can hold keys and tokens.
_SETTING = re.compile(
    r"'(\w+_parallel_size|\w+_backend|max_num_\w+|gpu_memory_utilization|kv_cache_dtype"
    r"|max_cudagraph_capture_size|enforce_eager|method|num_speculative_tokens)': '?([\w.-]+)"
)


@dataclass
class ServerLog:
    path: Path
    secrets: Sequence[str] = field(default=(), repr=False)
    _offset: int = 0
    _inode: int | None = None

    def __post_init__(self) -> None:
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise BadInputError(f"--server-log {self.path} is not a file")
            self.path.open("rb").close()
        except OSError as error:
            raise BadInputError(f"cannot read --server-log {self.path}: {error.strerror}") from None

    def _new_lines(self) -> Iterator[str]:
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_ino != self._inode or status.st_size < self._offset:  # rotated
                self._inode, self._offset = status.st_ino, 0
            is_last = False
            while not is_last:
                file.seek(self._offset)
                data = file.read(_BLOCK_BYTES)
                # An unfinished line is read again, in case it was cut in a telling phrase.
                whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                if not (is_last := len(data) < _BLOCK_BYTES):
                    data = data[: (whole := whole or _BLOCK_BYTES)]
                self._offset += whole
                yield from _COLOUR.sub("", data.decode(errors="replace")).splitlines()

    def facts(self) -> dict[str, Any]:
        """The settings of the latest start. What is read here is not looked at again."""
        facts: dict[str, Any] = {}
        for line in self._new_lines():
            if _ARGUMENTS in line:
                facts = {"arguments": dict(_SETTING.findall(line))}
            elif found := _OURS.search(line):
                facts[f"{found[1]}_plan" if found[1] else "routes"] = found[2]
            elif "CPU KV cache size" in line:
                facts["device"] = "cpu"
        return facts

    def trouble(self) -> list[Rejection]:
        """The compilations and restarts that were logged since the last call."""
        found: dict[Rule, str] = {}
        try:
            for line in self._new_lines():
                if _STARTED.search(line):
                    found["restarted"] = "the log shows a new start"
                if "compiled" not in found and _MONITOR_ON not in line and _COMPILED.search(line):
                    found["compiled"] = f"the log says: {excerpt(redact(line, self.secrets))}"
        except OSError as error:
            found["compiled"] = f"the log can no longer tell: {error}"
        return [Rejection(rule=rule, reason=reason) for rule, reason in found.items()]
