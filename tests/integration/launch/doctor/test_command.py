import json
import os
import shutil

import pytest

from tests.support.launch.commands import (
    call,
    free_port,
    nvcc,
    nvidia_smi,
    program,
    run,
    tool_environment,
)
from vllm_ds4_overlay.base.child import Outcome
from vllm_ds4_overlay.hardware.gpus import Gpu
from vllm_ds4_overlay.launch.doctor import checkup, links, software
from vllm_ds4_overlay.policy.finding import Finding, Status

CARD = 97887


def doctor(*words, **env):
    done = call("doctor", "--json", *words, **env)
    report = done.json
    assert done.status == int(not report["ok"])
    assert all(one["fix"] for one in report["findings"] if one["status"] not in ("ok", "skip"))
    return report["findings"]


def said(findings, status):
    return " | ".join(f"{f['check']}: {f['text']}" for f in findings if f["status"] == status)


def test_every_probe_passes_on_simulated_gpus_and_leaves_nothing_behind(checkpoint, tmp_path):
    keys = [f"MODEL={checkpoint()}", f"PORT={free_port()}", "TP=2"]
    places = dict.fromkeys(("HOME", "TMPDIR"), str(tmp_path))
    done = run("doctor", "simulator", *keys, "--timeout", 600, "--json", **places)
    found = json.loads(done.stdout)["findings"]
    passed = {one["check"] for one in found if one["status"] == "ok"}
    assert passed >= {"hooks", "checkpoint", "p2p", "collective", "all-reduce"}, found
    assert list(tmp_path.iterdir()) == []


@pytest.mark.thorough
def test_a_vllm_that_lacks_a_name_is_not_taken_for_a_broken_install(monkeypatch):
    removal = "import vllm.distributed; del vllm.distributed.get_ep_group"
    monkeypatch.setattr(software, "_HOOK_PROBE", removal + software._HOOK_PROBE)
    found = software.check_hooks(os.environ, has_gpu=False, seconds=600)
    assert found.status == "fail" and found.text.startswith("cannot import name 'get_ep_group'")


def test_a_vllm_that_does_not_import_is_reported(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcudart.so.12 is missing')")
    found = software.check_hooks({"PYTHONPATH": str(tmp_path)}, has_gpu=False, seconds=600)
    assert found.status == "fail" and "libcudart.so.12" in found.text


def test_a_host_with_no_gpu_is_told_why(tmp_path):
    path = program(tmp_path, "nvidia-smi", "echo 'No devices were found'; exit 6")
    assert "No devices were found" in said(doctor("--quick", PATH=path), "warn")


@pytest.mark.parametrize(
    ("host", "status", "text"),
    [
        ({"mebibytes": [CARD] * 3}, "ok", "memory: fits, with about"),
        ({"mebibytes": [CARD] * 2}, "fail", "needs 3 GPUs on this host, and finds 2"),
        ({"mebibytes": [CARD] * 3, "capability": "7.5"}, "fail", "no DeepSeek V4 attention kernel"),
        (
            {"mebibytes": [CARD] * 3, "capability": "9.0"},
            "fail",
            "0, 1, 2: the MoE backend b12x",
        ),
        ({"mebibytes": [CARD, CARD, 49140]}, "warn", "the tightest GPU is"),
        ({"mebibytes": [CARD] * 3, "used": 20000}, "warn", "in use already"),
        ({"mebibytes": [CARD] * 3, "driver": "520.1"}, "warn", "too old for CUDA"),
        ({"mebibytes": ["[N/A]"] * 3, "used": "[N/A]"}, "ok", "shared memory"),
    ],
)
def test_the_gpus_are_held_against_the_profile(tmp_path, host, status, text):
    keys = ["3x-rtxpro6000", f"PORT={free_port()}", "--quick"]
    assert text in said(doctor(*keys, PATH=nvidia_smi(tmp_path, **host)), status)


@pytest.mark.parametrize(
    ("keys", "text"),
    [(["VLLM_PLUGINS=ds4_overlay"], "excludes ds4_sim"), (["MODEL=/absent"], "is not a folder")],
)
def test_serve_starts_nothing_when_a_quick_check_fails(checkpoint, tmp_path, keys, text):
    model = [] if keys[0].startswith("MODEL") else [f"MODEL={checkpoint()}"]
    ours = tool_environment(tmp_path, "echo started")
    done = run("serve", "simulator", *model, *keys, f"PORT={free_port()}", command=ours)
    assert (done.returncode, done.stdout) == (1, "") and text in done.stderr


def test_an_old_nvcc_fails_the_doctor_and_stops_the_start(tmp_path):
    nvcc(tmp_path, "12.8")
    ours = tool_environment(tmp_path, "echo started")
    keys, path = ["3x-rtxpro6000", f"PORT={free_port()}"], nvidia_smi(tmp_path, [CARD] * 3)
    assert "vLLM finds 12.8" in said(doctor(*keys, "--quick", PATH=path), "fail")
    done = run("serve", *keys, command=ours, PATH=path)
    assert (done.returncode, done.stdout) == (1, "") and "set CUDA_HOME" in done.stderr
    nvcc(tmp_path, "12.9")
    assert run("serve", *keys, command=ours, PATH=path).stdout == "started\n"


@pytest.mark.parametrize(("load_format", "status"), [("safetensors", "fail"), ("dummy", "skip")])
def test_a_load_format_does_not_hide_missing_weights(checkpoint, tmp_path, load_format, status):
    shutil.copy(checkpoint() / "config.json", tmp_path)
    found = doctor("--quick", "simulator", f"MODEL={tmp_path}", "--", "--load-format", load_format)
    assert [one["status"] for one in found if one["check"] == "checkpoint"] == [status]


@pytest.mark.parametrize(
    ("name", "env", "why"),
    [
        ("NVIDIA GeForce RTX 5090", {}, "GeForce"),
        ("NVIDIA H200", {"DS4_ALLREDUCE_P2P": "0"}, "DS4_ALLREDUCE_P2P"),
        ("NVIDIA H200", {"NCCL_P2P_LEVEL": "LOC"}, "NCCL_P2P_LEVEL"),
        ("NVIDIA H200", {}, ""),
        ("NVIDIA GeForce RTX 5090", {"DS4_ALLREDUCE_P2P": "1"}, ""),
    ],
)
def test_no_probe_makes_a_peer_copy_that_the_server_would_avoid(monkeypatch, name, env, why):
    ran = {}

    def run_python(arguments, env, seconds):
        ran[arguments[2]] = env.get("NCCL_P2P_DISABLE")
        return Outcome([[0, 1, "ok"], [1, 0, "ok"]])

    monkeypatch.setattr(links, "run_python", run_python)
    monkeypatch.setattr(software, "check_hooks", lambda *_: Finding("hooks", Status.OK, ""))
    gpus = [Gpu(str(n), "", name, "0000:ff:00.0", "12.0", "580", 1, 0) for n in range(2)]
    found = {one.check: one for one in checkup.slow_checks(checkup.Host(None, env, gpus, ""), 1)}
    assert why in found["p2p"].text
    assert ("copies" in ran, ran["stock"]) == ((False, "1") if why else (True, None))


@pytest.mark.parametrize("command", ["doctor", "serve"])
def test_a_key_given_as_an_argument_leaves_the_process_list(tmp_path, command):
    path = program(tmp_path, "nvidia-smi", 'tr "\\0" " " < /proc/$PPID/cmdline > "$SEEN"; exit 6')
    run(
        command,
        "3x-rtxpro6000",
        "API_KEY=s3cret-value",
        *["--quick"] * (command == "doctor"),
        PATH=path,
        SEEN=str(tmp_path / "seen"),
    )
    assert "3x-rtxpro6000 API_KEY=<secret>" in (tmp_path / "seen").read_text()


def test_a_damaged_tokenizer_fails_unless_another_is_given(checkpoint, tmp_path):
    shutil.copytree(checkpoint(), folder := tmp_path / "model")
    (folder / "tokenizer.json").write_text("<html>")
    words = ["doctor", "--quick", "simulator", f"MODEL={folder}", f"PORT={free_port()}"]
    assert "tokenizer.json" in call(*words).out
    assert call(*words, "--", "--tokenizer", checkpoint()).status == 0
