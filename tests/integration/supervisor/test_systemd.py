import os
import shlex
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.supervisor.harness import in_process
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.systemd import unit

needs_systemd = pytest.mark.skipif(
    shutil.which("systemd-analyze") is None, reason="needs systemd-analyze (Debian: systemd)"
)


SHELL = {"PATH": "/usr/bin:/bin", "HOME": "/home/me"}


def printed(*words, **env):
    return in_process("systemd", *words, env=SHELL | env)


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
    text = printed("--stall-timeout", "40", *words).stdout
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


@needs_systemd
@pytest.mark.parametrize("name", ["it's", 'a"b', "a\\b", "$HOME 100%"])
def test_the_launcher_may_be_in_any_folder(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    (launcher := tmp_path / name / "vllm-ds4").symlink_to("/bin/echo")
    text = unit("x", [str(launcher), "it's run"], "root", Policy(), {})
    assert "ds4.service" not in verify(tmp_path, text).stderr
    [line] = [line for line in text.splitlines() if line.startswith("ExecStart=")]
    command = shlex.split(line.partition("=")[2].replace("$$", "$").replace("%%", "%"))
    assert subprocess.check_output(command) == b"it's run\n"


def test_a_dollar_is_not_expanded():
    assert '"$$HOME"' in unit("x", ["/bin/true", "$HOME"], "root", Policy(), {})


def test_bytes_that_are_not_text_are_escaped():
    assert r'"a\xff"' in unit("x", ["/bin/true", os.fsdecode(b"a\xff")], "root", Policy(), {})


@pytest.mark.parametrize(
    "words",
    [
        ["simulator", "MODEL=m", "API_KEY=canary"],
        ["simulator", "MODEL=m", "EXTRA_ARGS=--api-key canary"],
        ["simulator", "MODEL=m", "--", "--otlp-traces-endpoint", "https://me:canary@127.0.0.1"],
        ["simulator", "MODEL=m", "--", "--kv-transfer-config", '{"a": {"password": "canary"}}'],
        ["--url", "localhost:1", "--", "env", "HF_TOKEN=canary", "true"],
        ["--url", "localhost:1", "--", "sh", "-c", "vllm serve m --api-key canary"],
        ["--url", "http://me:canary@localhost:1", "--", "true"],
        ["--url", "localhost:1/ready?token=canary", "--", "true"],
    ],
)
def test_no_secret_goes_into_a_unit(words):
    done = printed(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert "profile's file" in done.stderr and "canary" not in done.stderr


def test_a_unit_of_vllm_serve_is_public_and_keyless_only_if_its_command_says_so():
    command = ["--url", "localhost:1", "--", "vllm", "serve", "m"]
    silent = printed(*command, PATH=os.environ["PATH"])
    assert (silent.returncode, silent.stdout) == (2, "") and "every interface" in silent.stderr
    assert (
        "--host 0.0.0.0" in printed(*command, "--host", "0.0.0.0", PATH=os.environ["PATH"]).stdout
    )


@pytest.mark.parametrize(
    ("lines", "env"),
    [
        ("API_KEY=${MY_KEY:-}\nGPUS=${GPUS:-0,1,2}", {"MY_KEY": "canary", "GPUS": "3,4,5"}),
        ("API_KEY=$VLLM_PHRASE", {"VLLM_PHRASE": "canary"}),
        ("", {"VLLM_API_KEY": "canary"}),
        ("API_KEY=k", {"HF_TOKEN": "canary", "HTTPS_PROXY": "http://me:canary@127.0.0.1"}),
    ],
)
def test_a_unit_that_would_lack_this_shells_values_is_refused(tmp_path, lines, env):
    (tmp_path / "my.env").write_text(f"TP=3\nHOST=0.0.0.0\n{lines}\n")
    done = printed(tmp_path / "my.env", **env)
    assert (done.returncode, done.stdout) == (2, "")
    assert all(name in done.stderr for name in env) and "canary" not in done.stderr


def test_a_command_that_reads_this_shells_values_is_refused(tmp_path):
    (script := tmp_path / "start.sh").write_text('cd "$PWD"; vllm serve "${MY_MODEL}" $UNSET')
    for command in (["sh", script], ["sh", "-c", "vllm serve $MY_MODEL"]):
        done = printed("--url", "localhost:1", "--", *command, MY_MODEL="m", PWD="/")
        assert done.returncode == 2 and "shell's MY_MODEL, and" in done.stderr
    done = printed("--url", "localhost:1", "--", "vllm-ds4", "serve", "--from-env", TP="3")
    assert done.returncode == 2 and "shell's TP, and" in done.stderr


def test_the_unit_launches_what_this_shell_would(tmp_path):
    (profile := tmp_path / "my.env").write_text(
        "TP=3\nMODEL=${HOME}/m\nPORT=${MY_PORT:-8001}\nHOST=0.0.0.0\nAPI_KEY=canary\nHF_TOKEN=canary"
    )
    shaping = {"CUDA_VISIBLE_DEVICES": "3,4,5", "NCCL_P2P_DISABLE": "1", "HF_HOME": "/a $b%"}
    text = printed(
        profile, **shaping, VLLM_API_KEY="canary-2", HF_TOKEN="canary-3", OTHER="x"
    ).stdout
    lines = [line.partition("=")[2] for line in text.splitlines() if line.startswith("Environment")]
    env = dict(shlex.split(line)[0].replace("%%", "%").split("=", 1) for line in lines)
    assert env == SHELL | shaping and "canary" not in text


@needs_systemd
@pytest.mark.parametrize("limit", [[], ["--max-restarts=3"], ["--peer-timeout=60"]])
def test_systemd_restarts_whatever_fails_unless_it_was_told_to_give_up(tmp_path, limit):
    text = printed("--skip-checks", *limit, "simulator", "MODEL=m").stdout
    assert "ds4.service" not in verify(tmp_path, text).stderr
    settings = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    assert (settings["Restart"], settings["StartLimitIntervalSec"]) == ("on-failure", "0")
    assert settings.get("RestartPreventExitStatus") == ("1" if limit else None)
    assert "--skip-checks" in shlex.split(settings["ExecStart"])
