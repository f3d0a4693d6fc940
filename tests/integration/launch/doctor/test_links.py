"""No GPU is at hand, so faulty links are played by real child processes that copy badly or hang."""

import os

import psutil
import pytest
import torch

from vllm_ds4_overlay.base.child import Outcome, run_python
from vllm_ds4_overlay.launch.doctor import probe
from vllm_ds4_overlay.launch.doctor.links import check_links

NAMES = ["4", "5", "6"]
PAIRS = [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]
GOOD = Outcome([[*pair, "ok"] for pair in PAIRS])


def findings(copies, needs_p2p_off=False, p2p_off=False):
    ran = []

    def run(name, env):
        ran.append((name, env.get("NCCL_P2P_DISABLE")))
        hangs = needs_p2p_off and not env
        return copies if name == "copies" else Outcome(["routes"], "no answer" * hangs)

    return list(check_links(run, NAMES, "NCCL", p2p_off)), ran


@pytest.mark.parametrize(
    ("copy", "verdict"),
    [
        (torch.Tensor.copy_, "ok"),
        (lambda to, source: None, "zeros"),
        (lambda to, source: torch.clamp(source, max=8000, out=to), "wrong"),
    ],
)
def test_a_copy_that_succeeds_is_still_compared(monkeypatch, copy, verdict):
    monkeypatch.setattr(torch.Tensor, "copy_", copy)
    assert probe.copy_verdict(torch.device("cpu"), torch.device("cpu"), 0) == verdict


def test_one_pair_that_copies_zeros_turns_p2p_off_for_all():
    (p2p, collective, _), ran = findings(Outcome([*GOOD.results[:5], [2, 1, "zeros"]]))
    assert (p2p.status, p2p.text) == ("fail", "copies 6->5 arrive as zeros")
    assert "P2P=0" in p2p.fix and collective.text.endswith("without P2P")
    assert ran[1:] == [("stock", "1"), ("ours", "1")]


def test_a_collective_that_hangs_though_p2p_looks_good_names_the_fallback():
    (p2p, collective, _), _ = findings(GOOD, needs_p2p_off=True)
    assert (p2p.status, collective.status) == ("ok", "fail")
    assert "works without P2P" in collective.text and "P2P=0" in collective.fix


def test_p2p_that_is_turned_off_is_not_touched():
    assert findings(GOOD, p2p_off=True)[1] == [("stock", "1"), ("ours", "1")]


def test_a_hung_probe_is_ended_with_its_children_and_its_pair_is_named():
    code = """if True:
        import subprocess
        from vllm_ds4_overlay.base.child import report
        child = subprocess.Popen(["sleep", "600"])
        report([0, 1, child.pid])
        child.wait()
    """
    outcome = next(o for s in (1, 5, 60) if (o := run_python(["-c", code], os.environ, s)).results)
    assert "the copy 4->6 did not finish: no answer within" in findings(outcome)[0][0].text
    left = [p for p in psutil.process_iter() if p.pid == outcome.results[0][2]]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(left, 2)[1])


def test_a_probe_that_crashes_gives_its_error():
    assert run_python(["-c", "raise OSError('gone')"], os.environ, 60).fault == "OSError: gone"
