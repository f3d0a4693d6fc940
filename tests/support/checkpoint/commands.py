"""Runs `plan`, `verify` and `doctor` in this process, with the environment of a new one."""

import os
from subprocess import CompletedProcess
from unittest import mock

from tests.support.bench.commands import cli
from tests.support.launch.commands import environment


def run(*words, **env):
    with mock.patch.dict(os.environ, environment(**env), clear=True):
        done = cli("", *words)
    return CompletedProcess(words, done.status, done.out, done.err)
