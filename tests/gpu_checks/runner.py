"""Runs steps side by side within a machine's limits and a deadline, saving each result."""

import json
import os
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.files import write_whole
from vllm_ds4_overlay.base.session import Scratch

PASSED, FAILED, NOT_RUN, LEFT_OUT = "passed", "FAILED", "not run", "left out"
GRACE_S = 10  # for an interrupted step to print what it has
Result = tuple[str, str]  # one of the four words, and the details


class Room(NamedTuple):
    """What a step needs, or what a machine has."""

    cores: float = 1
    gpu_gib: float = 0
    host_gib: float = 0


WHOLE_MACHINE = Room(*[float("inf")] * 3)


def by_exit_status(status: int, output: str) -> Result:
    if status == 0:
        return PASSED, ""
    return FAILED, f"exit status {status}: {output.strip().rpartition('\n')[2][:300]}"


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    needs: Room = field(default_factory=Room)  # A step that needs more than there is runs alone.
    env: Mapping[str, str] = field(default_factory=dict)
    limit_s: float = float("inf")  # after which it counts as hung
    judge: Callable[[int, str], Result] = by_exit_status
    lacks: str = ""  # why it cannot run here


class Results:
    """The folder's results.json and summary.txt. They list every step, whenever they are read."""

    def __init__(self, folder: Path, subject: str, names: Sequence[str], chosen: Sequence[str]):
        """Keeps the verdicts of an earlier call, if that had the same `subject`."""
        self.folder, self._subject = folder, subject
        self.by_name: dict[str, Result] = {
            name: (NOT_RUN, "not started") if name in chosen else (LEFT_OUT, "by your choice")
            for name in names
        }
        with suppress(FileNotFoundError):
            try:
                earlier = json.loads((folder / "results.json").read_bytes())
                other, steps = earlier["subject"], dict(earlier["steps"])
            except (ValueError, KeyError, TypeError):
                other, steps = "something else", {}
            if other != subject:
                raise BadInputError(f"{folder} holds the results of {other}; name a new folder")
            self.by_name |= {n: (v, d) for n, (v, d) in steps.items() if v in (PASSED, FAILED)}
        self._save()

    def set(self, name: str, result: Result) -> None:
        self.by_name[name] = result
        self._save()

    def named(self, verdict: str) -> list[str]:
        return [name for name, result in self.by_name.items() if result[0] == verdict]

    def line(self, name: str) -> str:
        verdict, details = self.by_name[name]
        return f"{verdict:8} {name}: {details}"

    def summary(self) -> str:
        counts = {word: len(self.named(word)) for word in (PASSED, FAILED, NOT_RUN, LEFT_OUT)}
        total = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
        return "\n".join([self._subject, *map(self.line, self.by_name), total])

    def _save(self) -> None:
        document = {"subject": self._subject, "steps": self.by_name}
        write_whole(self.folder / "results.json", json.dumps(document, indent=1).encode())
        write_whole(self.folder / "summary.txt", f"{self.summary()}\n".encode())


def run(steps: Sequence[Step], machine: Room, seconds: float, results: Results) -> None:
    """Starts each step that has no verdict, in order, as soon as there is room for it."""
    deadline = time.monotonic() + seconds
    waiting = [step for step in steps if step.name in results.named(NOT_RUN)]
    for step in list(waiting):
        if step.lacks or not shutil.which(step.command[0]):
            waiting.remove(step)
            results.set(step.name, (NOT_RUN, step.lacks or f"{step.command[0]} is not on PATH"))
    running: list[_Running] = []
    with ExitStack() as stack:
        while waiting or running:
            for step in list(waiting):
                needs = [step.needs, *(other.step.needs for other in running)]
                fits = all(sum(used) <= has for has, *used in zip(machine, *needs, strict=True))
                if time.monotonic() >= deadline:
                    results.set(step.name, (NOT_RUN, "out of time"))
                elif fits or not running:
                    results.set(step.name, (NOT_RUN, "cut short"))  # This stands if we are killed.
                    running.append(_Running(step, results.folder, stack.enter_context(ExitStack())))
                else:
                    continue
                waiting.remove(step)
            time.sleep(0.05)
            for each in list(running):
                if result := each.poll(deadline):
                    running.remove(each)
                    results.set(each.step.name, result)
                    print(results.line(each.step.name), flush=True)


class _Running:
    """A step's process. Its output goes to the folder's log.txt as it comes, behind its name."""

    def __init__(self, step: Step, folder: Path, cleanup: ExitStack) -> None:
        self.step, self._cleanup, self._started = step, cleanup, time.monotonic()
        self._stopped: tuple[float, Result] | None = None
        self._output, self._logged = b"", 0
        scratch = cleanup.enter_context(Scratch.open())
        written = cleanup.enter_context((scratch.folder / "output").open("wb"))
        self._source = cleanup.enter_context((scratch.folder / "output").open("rb"))
        self._log = cleanup.enter_context((folder / "log.txt").open("ab", buffering=0))
        self._write([f"$ {shlex.join(step.command)}".encode()])
        cleanup.callback(self._copy_output, ended=True)
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **step.env}
        self._process = cleanup.enter_context(scratch.run(step.command, env, written, ROOT))

    def poll(self, deadline: float) -> Result | None:
        """The result, once the step has ended and none of its processes is left."""
        self._copy_output()
        status, now = self._process.poll(), time.monotonic()
        if status is None and not self._stopped:
            if now >= self._started + self.step.limit_s:
                self._stopped = now, (FAILED, f"no end within {self.step.limit_s:g} s")
            elif now >= deadline:
                self._stopped = now, (NOT_RUN, "out of time")
            if self._stopped:
                self._process.send_signal(signal.SIGINT)
        if status is None and not (self._stopped and now >= self._stopped[0] + GRACE_S):
            return None
        self._cleanup.close()
        if self._stopped:
            verdict, details = self._stopped[1]
        else:
            verdict, details = self.step.judge(status, self._output.decode(errors="replace"))
        return verdict, f"{now - self._started:.0f} s{'; ' if details else ''}{details}"

    def _copy_output(self, ended: bool = False) -> None:
        self._output += self._source.read()
        end = len(self._output) if ended else self._output.rfind(b"\n") + 1
        self._write(self._output[self._logged : end].splitlines())
        self._logged = end

    def _write(self, lines: list[bytes]) -> None:
        self._log.write(b"".join(b"%s | %s\n" % (self.step.name.encode(), line) for line in lines))
