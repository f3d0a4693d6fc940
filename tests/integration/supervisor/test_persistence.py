"""The supervisor goes on through faults that pass, another supervisor, and its own log and disk."""

import json
import os
import socket
import subprocess

import pytest

from tests.support.supervisor.harness import Supervised, is_open, living, until
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.supervisor import sockets, takeover, tree
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.service import of_command
from vllm_ds4_overlay.supervisor.systemd import Notifier


def test_a_start_that_fails_many_times_is_tried_until_the_fault_has_passed(service):
    mount = service.folder / "mount"
    options, command = service.stand_in()[:3], service.stand_in()[3:]
    gated = ["sh", "-c", 'test -e "$0" || exit 1; exec "$@"', mount, *command]
    service.start("--backoff=0", *options, *gated).wait(lambda status: status["restarts"] > 6)
    mount.touch()
    service.wait(lambda status: status["state"] == "ready")


def test_a_model_that_is_missing_is_refused_as_by_serve_unless_it_has_served(service):
    service.use_stand_in_as_vllm()
    model = service.folder / "model"
    words = ["simulator", f"MODEL={model}", f"PORT={service.port}"]
    served = service.cli("serve", *words)
    assert served.returncode and "set MODEL to its folder" in served.stderr
    assert service.start(*words).exit_status() == 2
    assert "set MODEL to its folder" in service.output()
    assert not (service.folder / "events").exists()

    service.start("--skip-checks", *words).ready()
    assert service.stop() == 0
    service.start(*words).wait(lambda status: "set MODEL to its folder" in status["detail"])
    assert service.status()["state"] == "waiting"


def test_a_program_that_has_served_is_waited_for_by_the_next_supervisor(service):
    options, (python, *command) = service.stand_in()[:3], service.stand_in()[3:]
    (program := service.folder / "program").write_text(f'#!/bin/sh\nexec {python} "$@"\n')
    program.chmod(0o755)
    service.start(*options, program, *command).ready()
    assert service.stop() == 0
    away = program.rename(service.folder / "away")
    service.start(*options, program, *command).wait(lambda s: "not a program" in s["detail"])
    away.rename(program)
    service.ready()


def test_a_start_beside_a_stopping_supervisor_waits_and_serves(service, tmp_path_factory):
    service.start("--stop-timeout=600", *service.stand_in()).ready()
    (linger := service.folder / "linger").touch()
    service.process.terminate()
    with Supervised(tmp_path_factory.mktemp("new")) as new:
        new.port, new.url = service.port, service.url
        try:
            new.start(*new.stand_in())
            until(lambda: "waiting for the old supervisor" in new.output(), new.output)
        finally:
            linger.unlink()
        assert service.exit_status() == 0
        new.ready()
        assert new.events() == ["start head"]


def test_a_start_beside_a_supervisor_that_never_answers_fails(service, monkeypatch):
    monkeypatch.setattr(takeover, "_SILENT_SECONDS", 0)
    wanted = of_command(service.url, ["true"], Policy())
    with sockets.claim(wanted.endpoint.key), pytest.raises(BadInputError, match="not answer"):
        takeover.take_over(wanted, Notifier(), lambda: False)


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_stderr_that_nobody_reads_holds_up_no_restart_and_no_exit(service, gives_up):
    limit = ["--max-restarts=1"] * gives_up
    service.start("--backoff=0", *limit, *service.stand_in(), stderr=subprocess.PIPE).ready()
    with service.process.stderr:
        service.do("shout")
        service.do("exit")
        service.ready(restarts=1)
        processes = service.tree()
        service.do("exit") if gives_up else service.process.terminate()
        assert service.exit_status() == int(gives_up)
    assert not living(processes)


@pytest.mark.parametrize("fault", ["full", "hung", "no folder"])
def test_a_state_disk_that_fails_holds_up_neither_serving_nor_status(service, fault):
    folder = service.folder / "vllm-ds4"
    drafts = [folder / f"localhost-{service.port}{end}.new" for end in (".json", ".failure.log")]
    folder.touch() if fault == "no folder" else folder.mkdir()
    if fault != "no folder":
        (folder / "processes").mkdir()
        record = tree._record_path(f"{socket.gethostname()}-localhost-{service.port}-0")
        drafts.append(folder / "processes" / f"{record.name}.new")
    for draft in drafts:
        if fault == "full":
            draft.symlink_to("/dev/full")
        elif fault == "hung":
            os.mkfifo(draft)  # opening it waits for a reader
    service.start("--backoff=0", *service.stand_in()).ready()
    service.do("exit")
    service.ready(restarts=1)
    shown = service.cli("status", "--json")
    [status] = json.loads(shown.stdout)["services"]
    assert (shown.returncode, status["restarts"]) == (0, 1)
    assert "exited" in status["last_failure"]["reason"]
    assert service.stop() == 0 and not is_open(service.port)
    assert not list(folder.glob("*.json"))


def test_status_believes_the_supervisor_and_not_the_age_of_its_file(service):
    service.start(*service.stand_in()).ready()
    path = service.folder / f"vllm-ds4/localhost-{service.port}.json"
    until(lambda: json.loads(path.read_text())["state"] == "ready")
    path.with_name(f"{path.name}.new").symlink_to("/dev/full")
    os.utime(path, (0, 0))  # as after a step of the clock, or a long time with a full disk
    assert service.cli("status").returncode == 0
