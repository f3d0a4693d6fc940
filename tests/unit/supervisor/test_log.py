import io
import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_ds4_overlay.launch.first_error import first_error
from vllm_ds4_overlay.supervisor import log as module
from vllm_ds4_overlay.supervisor.background import Writer
from vllm_ds4_overlay.supervisor.disk import KEPT_FAILURES, KEPT_IN_A_ROW, FailureLog
from vllm_ds4_overlay.supervisor.log import Log
from vllm_ds4_overlay.supervisor.stderr import recent

KEY = "sk-0123456789abcdef"


def read(log, *lines):
    log.follow(io.StringIO("".join(f"{line}\n" for line in lines)), is_quiet=lambda: True)
    return log


def test_a_repeated_warning_is_no_progress_and_a_counter_is():
    waits = [f"INFO 01-02 08:{m}:07 [shm_broadcast.py:7] No available block" for m in (10, 11, 12)]
    assert read(Log("", ()), *waits).new_lines == 1
    assert read(Log("", ()), "shard 1/46", "shard 2/46", "shard 3/46").new_lines == 3


@pytest.mark.parametrize(
    "poll", ['/health HTTP/1.1" 200 OK', '/metrics HTTP/1.1" 401 Unauthorized']
)
def test_polls_do_not_push_the_cause_out_of_the_kept_lines(poll, monkeypatch):
    monkeypatch.setattr("sys.__stderr__", None)
    kept = ["the cause", 'INFO: - "POST /v1/completions HTTP/1.1" 200 OK']
    lines = [*kept, *[f'INFO:     127.0.0.1:58632 - "GET {poll}'] * 3000]
    (log := Log("", ())).follow(io.StringIO("\n".join(lines)), is_quiet=lambda: False)
    assert list(log.tail) == kept == recent.describe()["lines"][-2:]


def test_the_history_is_bounded_and_a_crash_loop_keeps_its_first_failures(tmp_path):
    def fail(reason, in_a_row):  # each time under a new supervisor
        path.write_text(FailureLog(path).add("2027-01-02T03:04:05", reason, ["a line"], in_a_row))
        return [line.split()[2] for line in path.read_text().splitlines() if line[:3] == "==="]

    (path := tmp_path / "failure.log").write_text("as 0.1.0 wrote it\n")
    fail("first", 1)
    assert path.read_text() == "as 0.1.0 wrote it\n=== 2027-01-02T03:04:05 first\na line\n"
    kept = [fail(str(n), n) for n in range(2, 100)][-1]
    assert kept == ["first", *map(str, range(2, KEPT_IN_A_ROW)), "99"]
    assert [fail("rare", 1) for _ in range(30)][-1] == ["rare"] * KEPT_FAILURES


def test_the_cause_is_the_first_error_that_the_service_did_not_get_over(monkeypatch):
    log = read(
        Log("", ()), "WARNING errors like `OSError: [Errno 24]`", "KeyError: 1", "OSError: 2"
    )
    assert log.first_error == "KeyError: 1"
    log.serving()
    assert read(log, "ValueError: a bad request").first_error == "ValueError: a bad request"
    monkeypatch.setattr(module, "_CAUSE_SECONDS", -1)
    assert log.first_error == ""


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("(Worker pid=7) ERROR 01-02 08:10:07 [core.py:9] KeyError: 1", "KeyError: 1"),
        ("[rank0]: RuntimeError: no memory", "RuntimeError: no memory"),
        ("subprocess.TimeoutExpired: nvcc", "subprocess.TimeoutExpired: nvcc"),
        ("INFO 01-02 08:10:07 [fp8.py:9] falling back after ImportError: deep_gemm", ""),
        ("    except KeyError: pass", ""),
    ],
)
def test_a_supervised_and_a_local_server_find_the_same_error(line, error):
    assert read(Log("", ()), line).first_error == error
    assert (first_error(line) or [""])[0] == error


def test_the_log_of_failing_probes_is_no_progress():
    probes = [f'INFO:     127.0.0.1:{port} - "GET /ready HTTP/1.1" 503' for port in (4001, 4002)]
    assert read(Log("", ()), *probes).new_lines == 0


@pytest.mark.parametrize("secret", [KEY, "k3y"])
@pytest.mark.parametrize("before", ["\x1b[32m", "header\\n", "Key%20", "="])
def test_a_secret_is_hidden_whatever_stands_before_it(before, secret):
    assert list(read(Log("", [secret]), f"{before}{secret}").tail) == [f"{before}<secret>"]


@settings(max_examples=40)
@given(
    st.sampled_from([4096, 32768, 49152, 65536, 98304]),
    st.integers(0, 45),
    st.sampled_from([(KEY, "<secret>"), ("'password': 'not known'", "'password': '<secret>'")]),
)
def test_no_cut_of_a_long_line_shows_a_secret_or_loses_text(cut, back, forms):
    written, shown = (f"{'.' * (cut - back)} {form} {'.' * 70_000}" for form in forms)
    assert "".join(read(Log("", [KEY]), written).tail) == shown


def test_a_line_with_no_place_to_cut_is_left_out():
    tail = read(Log("", ()), "https://me:" + "p" * 65_000 + "@host" + "." * 9999, "next").tail
    assert "ppp" not in "".join(tail) and tail[-1] == "next"


def test_a_reader_who_comes_back_gets_the_newest_lines_and_the_number_of_the_rest():
    reading, writing = os.pipe()
    writer = Writer(lambda _, data: os.write(writing, data), max_bytes=10_000)
    lines = [f"{n:099}" for n in range(5000)]
    adder = threading.Thread(target=lambda: [writer.put(n, f"{n}\n") for n in lines], daemon=True)
    adder.start()
    adder.join(180)
    assert not adder.is_alive()
    got = []
    with os.fdopen(reading) as stream:
        while lines[-1] not in got[-1:]:
            got.append(stream.readline().rstrip())
    os.close(writing)
    dropped = [int(line.split()[1]) for line in got if "dropped" in line]
    kept = [line for line in got if line.isdigit()]
    assert dropped and sum(dropped) + len(kept) == len(lines) and kept == sorted(kept)


def test_a_file_that_waits_for_the_disk_is_written_once_with_its_newest_text():
    entered, freed, written = threading.Event(), threading.Event(), []

    def write(name, data):
        entered.set()
        freed.wait()
        written.append((name, data))

    writer = Writer(write)
    writer.put("log", "hangs")
    entered.wait()
    for name, text in (("status", "old"), ("log", "next"), ("status", "new")):
        writer.put(name, text)
    freed.set()
    writer.flush()
    assert written == [("log", b"hangs"), ("log", b"next"), ("status", b"new")]
