"""Large logs and files, few descriptors, a full disk and a killed run."""

import json
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.integration.client.bench.test_validity import JIT, START, at_request
from tests.support.bench.commands import bench, cli
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.client.bench import server_log

PROGRAM = Path(sys.executable).with_name("vllm-ds4")
CODING = "coding --repeats 1 --max-tokens 10 -o r"


def start(server, line, limit=":"):
    words = ["bench", *line.split(), "--url", server.url, "--settle", "0", "--json"]
    command = ["sh", "-c", f'{limit}; exec "$@"', "sh", PROGRAM, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("end", ["\n", ""])
def test_a_log_is_never_all_in_memory(end):
    Path("log").write_text(("x" * 1000 + end) * 20_000 + "\n" + START)
    tracemalloc.start()
    try:
        assert "routes" in server_log.ServerLog(Path("log")).facts()
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@given(st.integers(0, 400))
def test_a_telling_line_is_found_once_wherever_a_block_ends(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "blocks.log"
    path.write_text("\n" * lines + JIT + "x\n" * 99)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server_log, "_BLOCK_BYTES", 128)
        log = server_log.ServerLog(path)
        assert [found.rule for found in log.trouble()] == ["compiled"] and not log.trouble()


@pytest.mark.parametrize("limit", ["-Sn", "-n"])
def test_more_streams_than_the_soft_limit_of_files_run_and_the_hard_one_is_named(serve, limit):
    line = "decode --contexts 0 --concurrency 100 --warmup 0 --repeats 1 --window 0.5"
    process = start(serve(tok_s=20, chunk=1), line, f"ulimit {limit} 100")
    out, err = process.communicate()
    if limit == "-n":
        assert process.returncode == 2 and "ulimit -Hn" in err
    else:
        assert json.loads(out)["cells"][0]["samples"][0]["active_streams"] > 99


def test_a_failed_save_names_the_file(serve):
    process = start(serve(), CODING, "ulimit -f 0")
    assert process.communicate()[1].splitlines()[-1] == "vllm-ds4: cannot save r: File too large"
    assert process.returncode == 1 and not list(Path().iterdir())


def test_a_run_that_dies_before_its_first_sample_does_not_block_the_next(serve):
    asked = threading.Event()
    process = start(serve(before_chat=at_request(1, asked.set, fault="frozen")), CODING)
    assert asked.wait(60) and cli(f"bench {CODING} --url {serve().url}").status == 2
    process.kill()
    process.communicate(timeout=60)
    assert bench(serve().url, CODING).json == json.loads(Path("r").read_text())
