import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support.transport.programs import need
from vllm_ds4_overlay.transport.bootstrap import SetupFailedError
from vllm_ds4_overlay.transport.cpu_backend import CpuBackend
from vllm_ds4_overlay.transport.tools.baselines import nccl_on_one_gpu
from vllm_ds4_overlay.transport.tools.command import main
from vllm_ds4_overlay.transport.tools.launcher import ThreadGroup

MODULE = [sys.executable, "-m", "vllm_ds4_overlay.transport"]
run = partial(main, prog="vllm-ds4 allreduce")


@need("g++")
def test_bench_prints_one_document_where_only_torch_is_installed(tmp_path):
    for package in ("vllm", "typer", "rich", "psutil", "matplotlib", "pydantic"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    arguments = "bench --on cpu --ranks 2,3 --sizes 8KB,30 --calls 2 --samples 1 --json"
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "DS4_ALLREDUCE_MAX_SIZE": "8KB"}
    result = subprocess.run([*MODULE, *arguments.split()], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert (document["format"], [run["ranks"] for run in document["runs"]]) == (1, [2, 3])
    for row, size in zip(document["runs"][1]["sizes"], (8192, 30), strict=True):
        assert row["bytes"] == size and min(row["microseconds"].values()) > 0
        assert list(row["microseconds"]) == ["host one-shot", "host two-shot", "AllReduce", "gloo"]


@need("g++")
def test_bench_prints_a_table_and_plots_it(tmp_path, capsys):
    plot = tmp_path / "plot.png"
    arguments = "bench --on cpu --ranks 2 --sizes 8KB,64KB --calls 2 --samples 1 --plot"
    assert run([*arguments.split(), str(plot)]) == 0
    heading, _, columns, first, second, *_ = capsys.readouterr().out.splitlines()
    assert heading.startswith("2 CPU processes") and columns.endswith("gloo / AllReduce")
    assert (first.split()[:2], second.split()[:2]) == (["8", "KiB"], ["64", "KiB"])
    assert plot.read_bytes().startswith(b"\x89PNG")


@need("g++")
@pytest.mark.parametrize(("victim", "status"), [("rank", 1), ("command", 130)])
def test_bench_keeps_the_sizes_that_it_finished_before_it_was_stopped(victim, status):
    sizes = range(1024, 9216, 2)  # far more than it will get to
    options = "--on cpu --ranks 2 --calls 2 --samples 1 --json --sizes"
    command = [*MODULE, "bench", *options.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen([*command, ",".join(map(str, sizes))], **pipes) as process:
        for _ in range(2):
            next(line for line in process.stderr if line.endswith(b" us\n"))
        ranks = [rank for child in process.children() for rank in child.children()]
        (ranks[0] if victim == "rank" else process).terminate()
        output, errors = process.communicate()  # Ends when all the ranks have.
    document = json.loads(output)
    assert b"Traceback" not in errors
    assert (process.returncode, document["format"]) == (status, 1) and document["error"]
    timed = [row["bytes"] for row in document["runs"][0]["sizes"]]
    assert len(timed) >= 2 and timed == list(sizes[: len(timed)])


@pytest.mark.parametrize("fault", ["ImportError", "TypeError"])
def test_a_baseline_that_is_missing_is_a_note_and_a_bug_is_not(tmp_path, monkeypatch, fault):
    (tmp_path / "cupy.py").write_text(f"raise {fault}('from CuPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    alone = ThreadGroup(0, 1, threading.Barrier(1), [None])
    with pytest.raises(SetupFailedError if fault == "ImportError" else TypeError, match="CuPy"):
        nccl_on_one_gpu(SimpleNamespace(group=alone, backend=CpuBackend()))


@need("g++")
def test_soak_reports_its_launches(capsys):
    assert (
        run(["soak", "--on", "cpu", "--ranks", "2", "--rounds", "1", "--placements", "pull"]) == 0
    )
    assert "pull  passed: 496 launches per rank" in capsys.readouterr().out


def test_a_soak_that_cannot_start_fails_in_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run(["soak", "--on", "cpu", "--ranks", "2", "--json"]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err == "error: no C++ compiler was found: install g++, or name one in CXX\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required"),
        ("soak --ranks 1", "from 2 to 16"),
        ("soak --ranks 3,x", "'x' is not a number"),
        ("soak --placements nvlink", "push, pull, host"),
        ("soak --on tpu", "invalid choice"),
        ("bench --sizes 3", "whole bf16"),
        ("bench --sizes big", "is not a size"),
        ("bench --sizes 4MB", "raise DS4_ALLREDUCE_MAX_SIZE"),
        ("bench --plot plot.txt", ".png"),
        ("bench --plot /no/such/folder/plot.png", "cannot write"),
        pytest.param(
            "soak --ranks 16",
            "too few GPUs",
            marks=pytest.mark.skipif(torch.cuda.device_count() >= 16, reason="has 16 GPUs"),
        ),
    ],
)
def test_bad_input_gets_one_line(arguments, words, capsys):
    assert run(arguments.split()) == 2
    output = capsys.readouterr()
    assert output.out == "" and words in output.err and output.err.count("\n") == 1


def test_help_and_settings_do_not_load_torch():
    code = (
        "import sys; from vllm_ds4_overlay.transport import AllReduceSettings;"
        "from vllm_ds4_overlay.transport.tools.command import main;"
        "sys.exit(main(['bench', '--help'], 'vllm-ds4 allreduce') or 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "usage: vllm-ds4 allreduce bench" in result.stdout


@need("g++")
@pytest.mark.parametrize(
    ("ending", "status"),
    # The benchmark that is stopped above ends its ranks as Ctrl-C does.
    [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 130, marks=pytest.mark.thorough)],
)
def test_no_rank_outlives_the_command(ending, status):
    command = [*MODULE, *["soak", "--on", "cpu", "--ranks", "2", "--rounds", "100000"]]
    default_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=default_ctrl_c) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"soaking"))
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(ending)
        assert b"Traceback" not in process.stderr.read()  # Ends when all its writers have.
        assert process.wait() == status
    assert len(family) >= 2
