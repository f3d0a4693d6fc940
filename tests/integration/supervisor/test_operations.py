"""Metrics, `logs`, `restart`, `stop`, and what `status` forgets."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.supervisor.harness import CLI, Supervised, free_port, is_open, living, until
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.supervisor import control, sockets
from vllm_ds4_overlay.supervisor.status import read_statuses, stored_status
from vllm_ds4_overlay.supervisor.tree import started

TOKEN = "hf_not_a_real_token"


def scrape(port):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    assert TOKEN not in text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return {(s.name.removeprefix("ds4_supervisor_"), *s.labels.values()): s.value for s in samples}


def test_a_service_is_watched_restarted_read_and_stopped(service):
    port = free_port()
    service.start(f"--metrics-port={port}", *service.stand_in(), HF_TOKEN=TOKEN).ready()
    bound = psutil.Process(service.process.pid).net_connections()
    assert [tuple(c.laddr) for c in bound if c.status == "LISTEN"] == [("127.0.0.1", port)]
    assert scrape(port)["restarts_total", "exit"] == 0

    first = service.tree()
    restarted = service.cli("restart")
    assert (restarted.returncode, living(first), is_open(service.port)) == (0, [], True)
    assert service.status()["last_failure"] is None
    service.do("exit")
    service.ready(restarts=2)
    found = scrape(port)
    assert {key for key, value in found.items() if value == 1} == {
        *(("state", "ready"), ("restarts_total", "exit"), ("restarts_total", "requested"))
    }
    assert abs(found["last_failure_timestamp_seconds",] - time.time()) < 600

    following = subprocess.Popen([CLI, "logs", "-f"], env=service.env, stdout=subprocess.PIPE)
    shown, last = following.stdout.readline(), service.tree()
    assert service.cli("stop", service.port).returncode == 0
    assert not living(last) and service.process.poll() == 0 and not is_open(port)
    shown = (shown + following.stdout.read()).decode()
    assert following.wait() == 0 and shown == service.output()
    assert "token <secret>" in shown and TOKEN not in shown
    assert service.cli("logs", "-n", 1).stdout == shown.splitlines(keepends=True)[-1]


def test_restart_applies_a_changed_profile_and_a_bad_one_leaves_the_server_running(service):
    service.use_stand_in_as_vllm()
    good = f"MODEL=m\nDS4_SIM=sm120\nTP=1\nPORT={service.port}\nAPI_KEY=sk-old\n"
    (profile := service.folder / "mine.env").write_text(good)
    service.start(profile).ready()
    assert "has changed" not in service.cli("status").stdout

    def answers(key):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.get(f"{service.url}/v1/models", headers=headers, trust_env=False).is_success

    for bad, said in (
        (f"{good}MAX_NUM_SEKS=1", "MAX_NUM_SEQS"),
        (good.replace("MODEL=m", "MODEL=/not/there"), "set MODEL to its folder"),
        (good.replace(str(service.port), str(free_port())), "cannot move"),
    ):
        profile.write_text(bad)
        refused = service.cli("restart", "--no-wait", profile)
        assert refused.returncode == 2 and said in refused.stderr
    assert service.events() == ["start head"] and answers("sk-old")

    profile.write_text(good.replace("sk-old", "sk-new"))
    assert f"{profile} has changed" in service.cli("status").stdout
    assert service.cli("restart", profile).returncode == 0
    assert answers("sk-new") and not answers("sk-old")
    shown = service.cli("status")
    assert shown.returncode == 0 and "has changed" not in shown.stdout

    # Only vLLM knows that these settings are bad. They have never served, so no retry can help.
    profile.write_text(f"{good}EXTRA_ARGS=--enforce-eager")
    assert service.cli("restart", profile).returncode == 1
    assert service.exit_status() == 2 and "refuses --enforce-eager" in service.output()


def test_a_path_means_that_file_and_a_name_that_two_files_have_is_refused(service, monkeypatch):
    service.use_stand_in_as_vllm()
    monkeypatch.chdir(service.folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(service.folder))
    for name, port in (("prod", service.port), ("test", free_port())):
        Path(name).mkdir()
        Path(name, "mine.env").write_text(f"MODEL=m\nDS4_SIM=sm120\nTP=1\nPORT={port}\n")
    Path("link").symlink_to("prod")
    service.start("--skip-checks", "prod/mine.env").ready()
    assert service.cli("stop", "./test/mine.env").returncode == 2
    assert not read_statuses("./test/mine.env") and not read_statuses("mine.env")
    for meant in ("mine", "./prod/mine.env", "link/mine.env", str(service.port)):
        assert control.choose(meant)["url"] == service.url
    assert service.cli("supervise", "test/mine.env", "MODEL=/not/there").returncode == 2
    assert control.choose("test/mine.env")["state"] == "failed"
    with pytest.raises(BadInputError, match="several services"):
        control.choose("mine")
    assert service.events() == ["start head"]


def test_a_frozen_supervisor_is_not_ready_and_can_be_stopped(service, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(service.folder))
    monkeypatch.setattr(sockets, "_ANSWER_SECONDS", 0.2)
    service.start(*service.stand_in()).ready()
    until(lambda: (stored_status(f"localhost-{service.port}") or {}).get("state") == "ready")
    psutil.Process(service.process.pid).suspend()
    until(lambda: psutil.Process(service.process.pid).status() == psutil.STATUS_STOPPED)
    try:
        [status] = read_statuses()
        control.stop(status, print)
    finally:
        service.process.send_signal(signal.SIGCONT)
    assert (status["state"], status["healthy"]) == ("unknown", False)
    assert service.exit_status() == 0 and not is_open(service.port)
    assert "asked to stop, by SIGTERM" in service.output()


def test_a_supervisor_of_release_0_1_0_is_named_and_can_be_stopped(service):
    """It left this file, held this lock, and had no socket to answer on."""
    key = f"localhost-{service.port}"
    lock = f"\0vllm-ds4-{key}-{zlib.crc32(key.encode()):08x}"
    script = f"import socket; (s := socket.socket(socket.AF_UNIX)).bind({lock!r}); input('.')"
    profile, pipe = service.folder / "mine.env", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script, profile], stdin=pipe, stdout=pipe) as old:
        old.stdout.read(1)
        record = {"format": 1, "name": "mine", "url": service.url, "state": "ready", "detail": ""}
        record |= {"since": "", "restarts": 0, "ranks": [], "engines": [], "last_failure": None}
        record |= {"supervisor": {"pid": old.pid, "started": started(old.pid)}}
        (path := service.folder / f"vllm-ds4/{key}.json").parent.mkdir()
        path.write_text(json.dumps(record))
        for words in (["status"], ["logs"], ["restart"], ["supervise", *service.stand_in()]):
            done = service.cli(*words)
            assert done.returncode and "is of vllm-ds4 0.1.0" in done.stdout + done.stderr
        assert service.cli("stop", "./mine.env").returncode == 2 and old.poll() is None
        assert service.cli("stop", profile).returncode == 0 and old.poll() == -signal.SIGTERM


def test_an_id_in_a_file_is_never_signalled_and_an_old_service_is_forgotten(service):
    bystander = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    record = {"format": 1, "name": "old", "url": service.url, "state": "ready", "detail": ""}
    record |= {"last_failure": None}
    record |= {"supervisor": {"pid": bystander.pid, "started": started(bystander.pid)}}
    (path := service.folder / f"vllm-ds4/localhost-{service.port}.json").parent.mkdir()
    path.write_text(json.dumps(record))
    refused = service.cli("stop")
    assert refused.returncode == 1 and "left alone" in refused.stderr and bystander.poll() is None
    bystander.communicate(b"\n")

    def listed(*words):
        found = json.loads(service.cli("status", "--json", *words).stdout)["services"]
        return [one["state"] for one in found]

    os.utime(path, (0, time.time() - 3700))
    assert (listed(), listed("old")) == ([], ["dead"])
    assert "its log is lost" in service.cli("logs").stderr
    path.write_text(json.dumps(record | {"url": f"http://192.0.2.5:{service.port}"}))
    assert listed(service.port) == ["dead"]


@pytest.mark.thorough
def test_only_the_service_that_is_named_is_touched(service, tmp_path_factory):
    with Supervised(service.folder) as sibling, Supervised(tmp_path_factory.mktemp("x")) as foreign:
        for one in (service, sibling, foreign):
            one.start(*one.stand_in())
        for one in (service, sibling, foreign):
            until(lambda one=one: one.cli("status", one.port).returncode == 0)
        assert "several services" in service.cli("stop").stderr
        for command in ("stop", "restart", "logs"):
            assert service.cli(command, foreign.port).returncode == 2
        assert service.cli("stop", sibling.port).returncode == 0
        assert [is_open(one.port) for one in (service, sibling, foreign)] == [True, False, True]
        assert "had ended" in service.cli("stop", sibling.port).stdout
        assert "is not running" in service.cli("restart", sibling.port).stderr


@pytest.mark.thorough
def test_a_restart_that_fails_says_so(service):
    script = f'[ -e {service.folder}/broken ] && exit 1; exec "$@"'
    words = service.stand_in()
    service.start(*words[:3], "sh", "-c", script, "sh", *words[3:]).ready()
    (service.folder / "broken").touch()
    done = service.cli("restart")
    assert done.returncode == 1 and "exited with status 1" in done.stderr


def test_a_metrics_port_that_is_taken_starts_nothing(service):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        option = f"--metrics-port={taken.getsockname()[1]}"
        assert service.start(option, *service.stand_in()).exit_status() == 2
    assert "Change --metrics-port" in service.output()
    assert not (service.folder / "events").exists() and service.status()["state"] == "failed"
