import os
import shlex
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.service import secrets_in
from vllm_ds4_overlay.supervisor.systemd import unit

needs_systemd = pytest.mark.skipif(
    shutil.which("systemd-analyze") is None, reason="needs systemd-analyze (Debian: systemd)"
)


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def verify(folder, text, level="info"):
    (path := folder / "ds4.service").write_text(text)
    done = subprocess.run(
        ["systemd-analyze", "verify", path],
        env={**os.environ, "SYSTEMD_LOG_LEVEL": level},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@needs_systemd
def test_the_unit_verifies_and_repeats_the_arguments(service):
    words = ["simulator", "MODEL=/models/my tiny", "--", "--seed", "1"]
    text = service.cli("systemd", "--stall-timeout", "40", *words).stdout
    assert "ds4.service" not in verify(service.folder, text).stderr
    settings = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    assert (settings["Type"], settings["WatchdogSec"]) == ("notify", "60")
    assert shlex.split(settings["ExecStart"])[1:] == [
        *("supervise", "--stall-timeout=40.0", "--", "simulator", "MODEL=/models/my tiny"),
        *("--seed", "1"),
    ]


@needs_systemd
@settings(max_examples=15)
@given(st.lists(st.text(" \\\"'%nh;#\n=é", min_size=1, max_size=8), min_size=1, max_size=8))
def test_systemd_reads_back_the_words_that_were_given(tmp_path_factory, words):
    text = unit("100%", ["/bin/true", *words], "root", Policy(), {})
    dump = verify(tmp_path_factory.mktemp("unit"), text, "debug").stdout
    [line] = [line for line in dump.splitlines() if "Command Line: " in line]
    # systemd prints the line quoted for a shell, with C escapes for control characters.
    quoted = line.partition("Command Line: ")[2].replace("\\\\", "\1").replace("\\n", "\n")
    assert shlex.split(quoted.replace("\1", "\\\\")) == ["/bin/true", *words]


def test_a_dollar_is_not_expanded():
    assert '"$$HOME"' in unit("x", ["/bin/true", "$HOME"], "root", Policy(), {})


def test_bytes_that_are_not_text_are_escaped():
    assert r'"a\xff"' in unit("x", ["/bin/true", os.fsdecode(b"a\xff")], "root", Policy(), {})


def test_secrets_are_found_in_any_command():
    line = "env HF_TOKEN=a vllm serve m --api_key b c --max-tokens 9 --hf-token=d --seed 1"
    assert secrets_in([*line.split(), "http://u:e@host"]) == [*"abcd", "http://u:e@host"]


def test_no_secret_goes_into_a_unit_and_none_is_dropped(service):
    given = service.cli("systemd", "simulator", "MODEL=m", "API_KEY=sk-1234")
    command = service.cli("systemd", "--url", service.url, "--", "env", "HF_TOKEN=sk-1234", "true")
    service.env["VLLM_API_KEY"] = "sk-1234"
    for done in (given, command, service.cli("systemd", "simulator", "MODEL=m")):
        assert (done.returncode, done.stdout) == (2, "")
        assert "profile's file" in done.stderr and "sk-1234" not in done.stderr
