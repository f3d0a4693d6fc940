import json

import pytest

from tests.support.supervisor.harness import free_port
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.command import launch_of, read_deployment
from vllm_ds4_overlay.launch.profile import load_profile
from vllm_ds4_overlay.supervisor import preflight as module
from vllm_ds4_overlay.supervisor.messages import Job, Stage
from vllm_ds4_overlay.supervisor.preflight import Preflight


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "vllm").touch(0o755)

    def check(env=None, **job):
        job = Job("test", ("vllm", "serve", "m"), {}, **job)
        return Preflight(job, {"PATH": str(tmp_path), **(env or {})}).poll()

    return check


def test_a_fabric_address_is_waited_for(check):
    assert check(address="127.0.0.1").stage is Stage.PREPARED
    report = check(address="192.0.2.1")  # reserved for documentation; it is only bound
    assert (report.stage, report.misconfigured) == (Stage.WAITING, False)
    assert "192.0.2.1" in report.detail


def test_a_head_that_refuses_is_reachable_and_one_that_is_silent_is_not(check, monkeypatch):
    head = ("127.0.0.1", free_port())
    assert check(rendezvous=head).stage is Stage.PREPARED
    monkeypatch.setattr(module, "_connect", lambda _: TimeoutError("timed out"))
    assert "cannot reach the head" in check(rendezvous=head).detail


def test_facts_hold_what_must_agree_and_not_what_may_differ(check, tmp_path):
    def facts(name, text, **env):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(text)
        return check(env, checkpoint=str(tmp_path / name)).facts

    head = facts("a", '{"x": 1, "y": 2}', NCCL_IB_HCA="mlx5_0")
    assert facts("b", json.dumps({"y": 2, "x": 1}, indent=2), NCCL_IB_HCA="mlx5_1") == head
    assert facts("c", '{"x": 1, "y": 3}') != head
    assert facts("d", '{"x": 1, "y": 2}', DS4_LAYOUT="padded") != head


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("DS4_ALLREDUCE_P2P", "0", True),
        ("NCCL_P2P_DISABLE", "1", True),
        ("VLLM_CACHE_ROOT", "/cache", True),
        ("NCCL_ALGO", "Ring", False),
        ("VLLM_DISABLE_PYNCCL", "1", False),
    ],
)
def test_serve_and_supervise_allow_the_same_differences(check, name, value, allowed):
    try:
        served = bool(
            launch_of(read_deployment(load_profile("2x-spark", [f"NODE1_{name}={value}"])))
        )
    except BadInputError:
        served = False
    supervised = check(checkpoint="m").facts == check(env={name: value}, checkpoint="m").facts
    assert served is supervised is allowed
