"""Runs `vllm-ds4` in this process, which saves half a second a call."""

import contextlib
import io
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from vllm_ds4_overlay.cli.main import main

CLI = str(Path(sys.executable).with_name("vllm-ds4"))


@dataclass(frozen=True)
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def samples(self):
        return [sample for cell in self.json["cells"] for sample in cell["samples"]]

    @property
    def rules(self):
        """For each sample, the rules that rejected it."""
        return [[rejection["rule"] for rejection in s["rejected"]] for s in self.samples]

    @property
    def statuses(self):
        return {found["name"]: found["status"] for found in self.json["checks"]}


def cli(line, *words):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", [CLI, *shlex.split(line), *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    if stop.value.code == 130:  # someone is stopping the tests
        raise KeyboardInterrupt
    return Done(stop.value.code or 0, out.getvalue(), err.getvalue())


def bench(url, line, *words, settle=0):
    return cli(f"bench {line}", *words, "--url", url, "--settle", settle, "--json")


def check(url, line="", *words):
    return cli(f"check {line}", *words, "--url", url, "--json")
