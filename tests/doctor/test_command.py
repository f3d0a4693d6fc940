import json

import pytest

from tests.launch.support import free_port, nvidia_smi, program, run
from vllm_ds4_overlay.doctor import software

CARD = 97887


def doctor(*words, **env):
    done = run("doctor", *words, "--json", **env)
    report = json.loads(done.stdout)
    assert done.returncode == int(not report["ok"])
    assert all(one["fix"] for one in report["findings"] if one["status"] not in ("ok", "skip"))
    return report["findings"]


def said(findings, status):
    return " | ".join(f"{f['check']}: {f['text']}" for f in findings if f["status"] == status)


def test_every_probe_passes_on_simulated_gpus_and_leaves_nothing_behind(checkpoint, tmp_path):
    keys = [f"MODEL={checkpoint()}", f"PORT={free_port()}", "TP=2"]
    found = doctor("simulator", *keys, "--timeout", 600, HOME=str(tmp_path), TMPDIR=str(tmp_path))
    passed = {one["check"] for one in found if one["status"] == "ok"}
    assert passed >= {"hooks", "checkpoint", "p2p", "collective", "all-reduce"}, found
    assert list(tmp_path.iterdir()) == []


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
        ({"mebibytes": [CARD] * 3, "capability": "8.9"}, "fail", "no DeepSeek V4 attention kernel"),
        ({"mebibytes": [CARD] * 3, "capability": "9.0"}, "fail", "b12x-a16 does not run on GPU 0,"),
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
    path = program(tmp_path, "vllm", "echo started")
    done = run("serve", "simulator", *model, *keys, f"PORT={free_port()}", PATH=path)
    assert (done.returncode, done.stdout) == (1, "") and text in done.stderr
