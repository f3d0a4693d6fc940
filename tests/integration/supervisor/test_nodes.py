"""Two nodes, through a real sshd."""

import signal

import psutil
import pytest

from tests.support.supervisor.harness import free_port, living, until

TOKEN = "hf_not_a_real_token"


@pytest.fixture
def start(service, sshd):
    service.use_stand_in_as_vllm()
    profile = service.folder / "pair.env"
    profile.write_text(
        f"MODEL=tiny\nTP=2\nPORT={service.port}\nMASTER_PORT={free_port()}\nHF_TOKEN={TOKEN}\n"
        "NODE0_ADDRESS=127.0.0.1\nNODE1_ADDRESS=127.0.0.1\nNODE1_SSH=worker\nDS4_SIM=sm120\n"
    )
    options = ("--stall-timeout=5", "--backoff=0", "--ssh", sshd.ssh, profile)
    return lambda *extra, **env: service.start(*options, *extra, **env)


def worker_of(service, restarts):
    status = service.ready(restarts)
    until(lambda: service.events().count("start worker") == restarts + 1)
    return psutil.Process(status["nodes"][1]["pid"])


def ssh_of(service):
    return next(process for process in service.tree() if process.name() == "ssh")


def test_nodes_wait_for_each_other_and_restart_together(service, sshd, start):
    start("--skip-checks").wait(lambda status: "Connection refused" in status["detail"])
    assert not (service.folder / "events").exists()
    sshd.start()
    worker = worker_of(service, 0)
    assert worker.environ()["HF_TOKEN"] == TOKEN
    for process in (*service.tree(), worker, worker.parent()):
        assert TOKEN not in " ".join(process.cmdline())

    service.do("close")
    old, worker = worker, worker_of(service, 1)
    assert not living([old])
    assert service.events()[2:4] == ["stop head", "stop worker"]
    said = [line.split(" ", 3)[-1] for line in service.output().splitlines() if "ing " in line]
    assert [line for line in said if line.startswith(("starting", "stopping"))][2:] == [
        *("stopping head", "stopping node 1 (worker)", "starting node 1 (worker)", "starting head")
    ]

    worker.kill()
    worker = worker_of(service, 2)
    assert "node 1 (worker): the command was ended by signal 9" in service.output()

    ssh_of(service).kill()
    old, worker = worker, worker_of(service, 3)
    assert not living([old])
    assert "the connection was lost" in service.status()["last_failure"]["reason"]

    assert service.stop() == 0
    assert not living([worker])
    assert "[node 1 (worker)] the worker was given the token <secret>" in service.output()
    assert TOKEN not in service.output()


def test_a_worker_outlives_neither_a_silent_connection_nor_its_supervisor(service, sshd, start):
    sshd.start()
    start("--skip-checks")
    worker = worker_of(service, 0)
    # As with a pulled cable, nothing closes: the worker's side only stops hearing.
    ssh = ssh_of(service)
    service.process.send_signal(signal.SIGSTOP)
    ssh.suspend()
    try:
        until(lambda: not living([worker]))
    finally:
        service.process.send_signal(signal.SIGCONT)
    worker = worker_of(service, 1)
    assert "node 1 (worker) has not reported" in service.status()["last_failure"]["reason"]
    assert not living([ssh])

    everything = [*service.tree(), worker, worker.parent()]
    service.process.kill()
    until(lambda: not living(everything))


def test_nodes_that_differ_are_not_launched(service, sshd, start):
    sshd.start()
    python, packages = service.install_stand_in("older")
    (packages / "vllm-0.35.0.dist-info").mkdir()
    (packages / "vllm-0.35.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    assert start("--remote-python", python, NCCL_ALGO="Tree").exit_status() == 2
    assert "NCCL_ALGO is Tree on head and unset on node 1" in service.output()
    assert "and 0.35.0 on node 1 (worker)" in service.output()
    assert not (service.folder / "events").exists()


def test_a_worker_is_checked_as_serve_would_check_it(service, sshd, start, monkeypatch):
    sshd.start()
    missing = service.folder / "not mounted"
    (service.folder / "flags.yaml").write_text("seed: 1\nhost: 0.0.0.0\n")
    words = (f"NODE1_MODEL={missing}", "--", "--config", "flags.yaml")
    monkeypatch.chdir(service.folder)  # the worker starts elsewhere, and so has no such file
    assert start(*words, VLLM_API_KEY="k").exit_status() == 2
    refusal = service.output().splitlines()[-1]
    assert "node 1 (worker): checkpoint" in refusal and str(missing) in refusal
    assert not (service.folder / "events").exists()


def test_a_worker_that_cannot_be_used_is_refused_with_the_cause(service, sshd, start):
    sshd.start()
    assert start("--remote-python", "/no/python").exit_status() == 2
    assert "/no/python" in service.output() and "--remote-python" in service.output()
    (sshd.folder / "user.pub").write_text("")
    assert start().exit_status() == 2
    assert "Permission denied" in service.output()
