"""Compiles DeepGEMM's kernels beside the ranks, many in one run of nvcc.

A launch asks for a hundred of them, and most of each one's time goes into parsing the same headers.
Since no kernel runs, a rank gets a placeholder at once. The rehearsal ends only when every kernel
that was asked for has been compiled, with DeepGEMM's own options.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from vllm_ds4_overlay.base.cache import digest
from vllm_ds4_overlay.base.session import Scratch
from vllm_ds4_overlay.lab.rehearsal.journal import Journal
from vllm_ds4_overlay.transport.compiler import compiler_error

_BATCH = 16
_PLACEHOLDER = """#!/bin/sh
for word; do
  [ "$previous" = --output-file ] && echo placeholder > "$word" && exit
  previous=$word
done
exec "$CUDA_HOME/bin/nvcc" "$@"
"""


@dataclass(frozen=True)
class _Kernel:
    source: Path
    options: tuple[str, ...]
    headers: tuple[str, ...]
    name: str  # DeepGEMM's own, which hashes its source and headers, and then our hash of the rest


@dataclass
class Compiler:
    nvcc: Path
    scratch: Path
    compiled: Path  # a lasting folder, with an empty file for each kernel that compiles
    journal: Journal
    error: str | None = None
    _seen: set[Path] = field(default_factory=set)
    _waiting: list[_Kernel] = field(default_factory=list)
    _running: tuple[subprocess.Popen[bytes], list[_Kernel]] | None = None
    _session: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @classmethod
    @contextlib.contextmanager
    def start(cls, nvcc: Path, scratch: Path, compiled: Path, journal: Journal) -> Iterator[Self]:
        for folder in (scratch, compiled):
            folder.mkdir(parents=True, exist_ok=True)
        (scratch / "nvcc").write_text(_PLACEHOLDER)
        (scratch / "nvcc").chmod(0o755)
        compiler = cls(nvcc, scratch, compiled, journal)
        with compiler._session:
            yield compiler

    @property
    def environment(self) -> dict[str, str]:
        """The placeholders lie in DeepGEMM's cache, which therefore must not outlive the run."""
        return {
            "DG_JIT_NVCC_COMPILER": str(self.scratch / "nvcc"),
            "DG_JIT_CACHE_DIR": str(self.scratch),
        }

    def poll(self, least: int = _BATCH) -> bool:
        """Starts a batch of at least this many kernels if it can. True if nothing is left to do."""
        if self._running and self._running[0].poll() is not None:
            self._session.close()
            self._collect(*self._running)
            self._running = None
        self._waiting += self._new_kernels()
        if not self._running and not self.error:
            alike: dict[object, list[_Kernel]] = defaultdict(list)
            for kernel in self._waiting:
                alike[kernel.options, kernel.headers].append(kernel)
            if len(batch := max(alike.values(), key=len, default=[])) >= least:
                self._begin(batch)
        return not self._running and not self._waiting

    def _new_kernels(self) -> Iterator[_Kernel]:
        for facts in sorted(set(self.scratch.glob("cache/*/meta.json")) - self._seen):
            self._seen.add(facts)
            command, source = json.loads(facts.read_text())["command"], facts.with_name("kernel.cu")
            options = tuple(shlex.split(command.partition("kernel.cubin ")[2]))
            headers = tuple(re.findall(r"#include.*", source.read_text()))
            name = f"{facts.parent.name}-{digest(options)}"
            if not (self.compiled / name).exists():
                yield _Kernel(source, options, headers, name)

    def _begin(self, batch: list[_Kernel]) -> None:
        self._waiting = [kernel for kernel in self._waiting if kernel not in batch]
        together = self.scratch / "batch.cu"
        together.write_text(
            "".join(
                f"#define __instantiate_kernel instantiate_{number}\n"
                f"{kernel.source.read_text()}\n#undef __instantiate_kernel\n"
                for number, kernel in enumerate(batch)
            )
        )
        command = [str(self.nvcc), together.name, "--cubin", *batch[0].options]
        own = self._session.enter_context(Scratch.open())
        with (self.scratch / "log").open("wb") as log:
            process = self._session.enter_context(own.run(command, os.environ, log, self.scratch))
        self._running = process, batch

    def _collect(self, process: subprocess.Popen[bytes], batch: list[_Kernel]) -> None:
        if process.returncode:
            cause = compiler_error((self.scratch / "log").read_text(errors="replace"))
            self.error = f"DeepGEMM's {batch[0].name.partition('.')[0]} does not compile: {cause}"
            return
        for kernel in batch:
            (self.compiled / kernel.name).touch()
            self.journal.add("compiled", text=f"deep_gemm {kernel.name}")
