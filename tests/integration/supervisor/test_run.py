"""The whole command, keeping real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import psutil
import pytest

from tests.support.launch.commands import program
from tests.support.supervisor.harness import in_process, is_open, living, until

QUICK = ("--stall-timeout=3", "--backoff=0", "--stop-timeout=0.5")


def test_each_fault_of_a_command_without_heartbeat_restarts_it(service):
    service.start(*QUICK, *service.stand_in()).ready()
    reasons = {
        "exit": "exited with status 0",
        "close": f"port {service.port} is closed",
        "fail": "/health answered 503",
    }
    for n, (fault, reason) in enumerate(reasons.items(), 1):
        old = service.tree()
        service.do(fault)
        failure = service.ready(restarts=n)["last_failure"]
        assert reason in failure["reason"]
        assert not living(old)
        if fault == "exit":
            assert failure["error"] == "RuntimeError: CUBLAS_STATUS_INTERNAL_ERROR"
    history = Path(failure["log"]).read_text()
    assert all(words in history for words in ("CUBLAS_STATUS", *reasons.values()))
    assert len(re.findall(r"^=== \d{4}-\d\d-\d\dT", history, re.MULTILINE)) == 3


def test_a_compiling_rank_is_spared_and_a_stuck_one_is_named(service):
    service.start(*QUICK, *service.stand_in("--ranks", 3)).ready(ranks=3)
    service.do("compile-5")
    service.wait(lambda s: {rank["state"] for rank in s["ranks"]} == {"working"})
    service.wait(lambda s: {(r["state"], r["finished"]) for r in s["ranks"]} == {("idle", 1)})
    reasons = {
        "hang": "a step has stood still",
        "skip": "never began step 1",
        "break": "all-reduce call 7 failed on rank 1",
    }
    for n, (fault, reason) in enumerate(reasons.items(), 1):
        service.do(fault)
        found = service.ready(restarts=n, ranks=3)["last_failure"]["reason"]
        assert reason in found
        assert "rank 1" in found and "rank 2" not in found


@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL", "agent"])
def test_the_whole_tree_ends_and_nothing_else(service, ending):
    service.start(*QUICK, "--max-restarts=0", *service.stand_in("--misbehave")).ready()
    ours = Path("/dev/shm", (service.folder / "segment").read_text())
    agent, *tree = service.tree()
    assert len(tree) == 3 and ours.exists()
    until(lambda: any(process.status() == psutil.STATUS_STOPPED for process in tree))
    records = service.folder / "vllm-ds4/processes"
    until(lambda: list(records.glob("*.json")))
    until(lambda: json.loads(next(records.glob("*.json")).read_text())["segments"])
    until(lambda: len(json.loads(next(records.glob("*.json")).read_text())["processes"]) == 3)
    theirs = SharedMemory(create=True, size=4096)
    bystander = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    try:
        if ending == "agent":
            agent.kill()
        else:
            service.process.send_signal(getattr(signal, ending))
        assert service.exit_status() == {"SIGINT": 0, "SIGKILL": -9, "agent": 1}[ending]
        if ending == "SIGKILL":
            until(lambda: not living([agent]))
        assert not living(tree) and not ours.exists() and not is_open(service.port)
        assert bystander.poll() is None and Path("/dev/shm", theirs.name).exists()
    finally:
        bystander.communicate(b"\n")
        theirs.unlink()
    status = service.cli("status", "--json")
    state = {"SIGINT": "stopped", "SIGKILL": "dead", "agent": "failed"}[ending]
    assert (status.returncode, json.loads(status.stdout)["services"][0]["state"]) == (1, state)


def test_a_young_child_in_a_session_of_its_own_ends_after_its_agent_is_killed(service):
    service.start(*service.stand_in()).ready()
    agent, note = service.tree()[0], service.folder / "detached"
    until(lambda: list(service.folder.glob("vllm-ds4/processes/*.json")))
    agent.suspend()  # so that it cannot list the child
    service.do("detach")
    child = psutil.Process(int(until(lambda: note.exists() and note.read_text())))
    agent.kill()
    service.ready(restarts=1)
    left = living([child])
    for process in left:
        process.kill()
    assert not left


def test_a_second_supervisor_changes_nothing_and_status_suits_a_health_check(service):
    assert service.cli("status").returncode == 1
    service.start(*service.stand_in("--ranks", 2)).ready(ranks=2)
    same = service.cli("supervise", *service.stand_in("--ranks", 2))
    assert same.returncode == 0 and "with the same settings" in same.stderr
    other = service.cli("supervise", "--url", f"localhost:{service.port}/v1", "--", "false")
    assert other.returncode == 2 and "another command" in other.stderr
    for name, value in (("CUDA_VISIBLE_DEVICES", "7"), ("NOTIFY_SOCKET", f"{service.folder}/n")):
        service.env[name] = value
        refused = service.cli("supervise", *service.stand_in("--ranks", 2))
        assert refused.returncode == 2 and f"pid {service.process.pid}" in refused.stderr
        del service.env[name]
    assert service.events() == ["start head"]
    for name in ((), (service.port,), (service.url,), (Path(sys.executable).name,)):
        shown = service.cli("status", *name)
        assert shown.returncode == 0
        assert all(word in shown.stdout for word in ("ready", "restarts  0", "rank 1", "idle"))
    assert service.cli("status", "another").returncode == 1


def test_a_crash_loop_with_a_limit_ends_loudly(service):
    crash = "print('OSError: no space left'); raise SystemExit(1)"
    options = ("--backoff=0", "--max-restarts=2", "--url", service.url)
    done = service.cli("supervise", *options, "--", sys.executable, "-c", crash)
    assert done.returncode == 1
    assert "giving up: 3 failed runs in a row" in done.stderr.splitlines()[-2]
    assert "(OSError: no space left)" in done.stderr.splitlines()[-2]
    assert service.status()["restarts"] == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "not a program that can be run"),
        (["sh", "-c", "echo 'vllm: error: unrecognized arguments' >&2; exit 2"], "unrecognized"),
        (["sh", "-c", "echo 'errors.BadInputError: TP=9 is too many'; exit 1"], "TP=9"),
    ],
)
def test_a_bad_configuration_is_not_tried_again(service, command, message):
    done = service.cli("supervise", "--url", service.url, "--", *command)
    assert done.returncode == 2 and message in done.stderr.partition("giving up")[2]
    assert service.status()["restarts"] == 0


def test_a_commands_secrets_stay_out_of_the_log_and_the_files(service):
    service.env["HF_TOKEN"] = "hf_inherited"
    script = 'echo "KeyError: $HF_TOKEN $2, waits $VLLM_ENGINE_READY_TIMEOUT_S"; exit 2'
    command = ("sh", "-c", script, "sh", "--api-key", "sk1", "-dp=2")
    done = service.cli("supervise", "--url", service.url, "--", *command)
    log = Path(service.status()["last_failure"]["log"])
    for text in (done.stderr, log.read_text()):
        assert "<secret> <secret>, waits 1000000" in text and "hf_inherited" not in text
    assert log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("as_profile", [True, False])
def test_a_key_on_the_command_line_is_in_no_process_list(service, as_profile):
    service.use_stand_in_as_vllm()
    profile = ["simulator", "MODEL=m", f"PORT={service.port}", "API_KEY=sk-canary"]
    profile += ["--", "--otlp-traces-endpoint", "https://me:canary@127.0.0.1/v1"]
    command = ["--url", service.url, "--", "vllm", "serve", "m", "--api-key", "sk-canary"]
    server = psutil.Process(
        service.start(*profile if as_profile else command).ready()["nodes"][0]["pid"]
    )
    assert server.environ()["VLLM_API_KEY"] == "sk-canary"
    lines = [" ".join(p.cmdline()) for p in (psutil.Process(service.process.pid), *service.tree())]
    assert "supervise" in lines[0] and "canary" not in "".join(lines)
    shown = service.cli("status", "--json").stdout
    assert "canary" not in shown + service.output() and "identity" not in shown


def test_a_probe_of_a_guarded_route_carries_the_key(service):
    _, _, *command = service.stand_in()
    url = f"{service.url}/v1/models"
    service.start("--url", url, *command, VLLM_API_KEY="sk-canary").ready()
    service.do("fail")
    service.wait(lambda status: "/v1/models answered 503" in status["detail"])
    assert "answered 401" not in service.output()


def test_another_server_on_the_port_does_not_pass_for_ours(service):
    with socket.create_server(("127.0.0.1", service.port)):
        done = service.cli("supervise", *service.stand_in())
    assert done.returncode == 2 and "something else is listening" in done.stderr
    assert not (service.folder / "events").exists()


def test_a_start_that_only_repeats_itself_is_ended(service):
    hung = 'while :; do echo "INFO $(date +%T) still waiting"; sleep 0.5; done'
    options = ("--start-timeout=3", "--max-restarts=0", "--url", service.url)
    done = service.cli("supervise", *options, "--", "sh", "-c", hung)
    assert done.returncode == 1 and "no sign of life" in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["no-such-profile"],
        ["--url", "ftp://127.0.0.1", "true"],
        ["--url", "http://127.0.0.1:99999", "true"],
        ["--stall-timeout=nan", "simulator"],
        ["simulator", "MODEL=m", "HOST=0.0.0.0"],
        ["2x-spark", "NODE_RANK=1"],
        ["simulator", "MODEL=m", "TP=2", "NODE1_ADDRESS=127.0.0.1", "--ssh=no-such-ssh"],
    ],
)
def test_bad_input_gets_one_line(service, arguments):
    done = in_process("supervise", *arguments, env=service.env)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1, done.stderr


def test_systemd_hears_ready_only_once_the_api_answers(service):
    address = f"vllm-ds4-test-{os.getpid()}"
    gate = service.folder / "gate"
    script = (
        f'test -z "$NOTIFY_SOCKET" || exit 2; until test -e {gate}; do sleep .1; done; exec "$@"'
    )
    options, command = service.stand_in()[:3], service.stand_in()[3:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        systemd.settimeout(120)
        service.start(*options, "sh", "-c", script, "sh", *command, NOTIFY_SOCKET=f"@{address}")
        while b"STATUS=starting" not in (message := systemd.recv(4096)):
            assert b"READY" not in message
        assert b"EXTEND_TIMEOUT_USEC=" in message and b"READY" not in message
        gate.touch()
        while b"READY=1" not in systemd.recv(4096):
            pass
        assert is_open(service.port)
        assert b"WATCHDOG=1" in systemd.recv(4096)
        (linger := service.folder / "linger").touch()
        service.process.terminate()
        while b"STATUS=stopping" not in (message := systemd.recv(4096)):
            pass
        linger.unlink()
        assert b"EXTEND_TIMEOUT_USEC=" in message


def test_a_profile_runs_our_own_vllm_and_not_the_one_on_path(service):
    service.use_stand_in_as_vllm()
    service.env["PATH"] = program(service.folder, "vllm", "exit 2")
    service.start("--skip-checks", "simulator", "MODEL=m", f"PORT={service.port}").ready()
    assert service.events() == ["start head"]
