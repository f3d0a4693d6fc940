import io

from vllm_ds4_overlay.supervisor import log as module
from vllm_ds4_overlay.supervisor.log import Log


def read(log, *lines):
    log.follow(io.StringIO("".join(f"{line}\n" for line in lines)), is_quiet=lambda: True)
    return log


def test_a_repeated_warning_is_no_progress_and_a_counter_is():
    waits = [f"INFO 01-02 08:{m}:07 [shm_broadcast.py:7] No available block" for m in (10, 11, 12)]
    assert read(Log("", ()), *waits).new_lines == 1
    assert read(Log("", ()), "shard 1/46", "shard 2/46", "shard 3/46").new_lines == 3


def test_probes_do_not_push_the_cause_out_of_the_kept_lines():
    probe = 'INFO:     127.0.0.1:58632 - "GET /health HTTP/1.1" 200 OK'
    assert list(read(Log("", ()), "the cause", *[probe] * 500).tail) == ["the cause"]


def test_the_cause_is_the_first_error_that_the_service_did_not_get_over(monkeypatch):
    log = read(
        Log("", ()), "WARNING errors like `OSError: [Errno 24]`", "KeyError: 1", "OSError: 2"
    )
    assert log.first_error == "KeyError: 1"
    log.serving()
    assert read(log, "ValueError: a bad request").first_error == "ValueError: a bad request"
    monkeypatch.setattr(module, "_CAUSE_SECONDS", -1)
    assert log.first_error == ""


def test_the_log_of_failing_probes_is_no_progress():
    probes = [f'INFO:     127.0.0.1:{port} - "GET /ready HTTP/1.1" 503' for port in (4001, 4002)]
    assert read(Log("", ()), *probes).new_lines == 0
