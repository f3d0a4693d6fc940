"""The process that `vllm-ds4 serve` becomes, and what the quick commands import."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import ROOT
from tests.support.launch.commands import (
    launch,
    program,
    run,
    tool_environment,
)
from vllm_ds4_overlay.launch.profile import bundled_profiles

SECRET = "s3cret-value"
TWO_NODES = "TP=2\nNODE0_ADDRESS=127.0.0.1\nNODE1_ADDRESS=127.0.0.2\n"
with_fixtures = settings(
    max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

SECRET = "s3cret-value"


def test_serve_becomes_its_own_vllm_with_the_command_that_it_prints(tmp_path):
    path = program(tmp_path, "vllm", "exit 9")
    ours = tool_environment(tmp_path, 'printf "%s\\0" "$VLLM_API_KEY" "$NCCL_X" "$@"; exit 7')
    words = ["3x-rtxpro6000", "NCCL_X=$(a) 'b'", f"API_KEY={SECRET}", "--", "--seed", "1"]
    printed = run("serve", "--dry-run", "--json", *words)
    ran = run("serve", "--skip-checks", *words, command=ours, PATH=path)
    (node,) = json.loads(printed.stdout)["nodes"]
    assert ran.stdout.split("\0")[:-1] == [SECRET, "$(a) 'b'", *node["argv"][1:]]
    assert ran.returncode == 7 and SECRET not in printed.stdout + printed.stderr + ran.stderr


def test_without_a_script_of_its_own_serve_runs_its_pythons_vllm(tmp_path):
    (module := tmp_path / "vllm/entrypoints/cli/main.py").parent.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    module.write_text("import sys; print(sys.prefix, sys.argv[1])")
    env = {"PATH": program(tmp_path, "vllm", "exit 9"), "PYTHONPATH": str(tmp_path)}
    ran = run("serve", "--skip-checks", "2x-spark", command=tool_environment(tmp_path), **env)
    assert ran.stdout == f"{tmp_path}/tool serve\n"


def test_the_wrapper_takes_keys_from_the_environment():
    def argv(*words, **env):
        done = run(*words, "--dry-run", "--json", command=ROOT / "scripts/run-ds4-server.sh", **env)
        return tuple(json.loads(done.stdout)["nodes"][0]["argv"])

    lines = bundled_profiles()["3x-rtxpro6000"].read_text().splitlines()
    keys = dict(line.split("=") for line in lines if line[:1].isupper())
    bare = argv("PORT=9", **keys, HOST="x86_64-conda-linux-gnu", PORT="8")
    assert bare == launch("3x-rtxpro6000", "PORT=9").nodes[0].argv
    assert argv("3x-rtxpro6000", MODE="dspark") == launch("3x-rtxpro6000-dspark").nodes[0].argv


@pytest.mark.parametrize(
    "words",
    [["serve", "3x-spark-ring", "--dry-run"], ["plan", "flash"], ["doctor", "--quick"], ["verify"]],
    ids=lambda words: words[0],
)
def test_quick_commands_import_neither_torch_nor_vllm(words, checkpoint):
    words = [*words, str(checkpoint()), "--tp", "3"] if words == ["verify"] else words
    code = "from vllm_ds4_overlay.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code, *words],
        env={"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout and "typer" in imported
    assert not imported & {"torch", "vllm", "huggingface_hub"}
