"""Real copies and real sums between the GPUs. A driver that reports P2P may still copy zeros."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations

from vllm_ds4_overlay.base.child import Outcome, run_python
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.p2p import NCCL_WITHOUT_P2P
from vllm_ds4_overlay.policy.finding import Finding, Status

Probe = Callable[[str, Mapping[str, str]], Outcome]
"""Runs the probe of this name, with these variables added."""

_NO_P2P = NCCL_WITHOUT_P2P | {Variable.ALLREDUCE_P2P: "0"}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_TURN_OFF = "set P2P=0 in the profile (NCCL_P2P_DISABLE=1), and see the acs and iommu findings"
_FAULTS = {"zeros": "arrive as zeros", "wrong": "arrive changed"}
_MOST_SHOWN = 6


def child_probe(kind: str, ranks: int, env: Mapping[str, str], seconds: float) -> Probe:
    """Runs probes in child processes. They stay within this host, so NCCL_NET is left out."""
    local = {name: value for name, value in env.items() if name != "NCCL_NET"} | _LOOPBACK
    module = ["-m", "vllm_ds4_overlay.launch.doctor.probe"]
    return lambda name, more: run_python(
        [*module, name, kind, str(ranks)], {**local, **more}, seconds
    )


def check_links(probe: Probe, names: Sequence[str], stock: str, p2p_off: bool) -> Iterator[Finding]:
    skipped = Finding("p2p", Status.SKIP, "turned off, so no peer copy is tried")
    yield (copies := skipped if p2p_off else _copies(probe("copies", {}), names))
    # One bad pair turns P2P off for all, as the server does: NCCL would trust the driver.
    broken = copies.status is Status.FAIL
    outcome = probe("stock", _NO_P2P if broken or p2p_off else {})
    over = f"{stock} all-reduce over {len(names)} ranks"
    if not outcome.fault:
        yield Finding("collective", Status.OK, f"{over} sums exactly" + " without P2P" * broken)
    elif not (broken or p2p_off or probe("stock", _NO_P2P).fault):
        broken = True
        text = f"{over} fails ({outcome.fault}), but works without P2P"
        yield Finding("collective", Status.FAIL, text, _TURN_OFF)
    else:
        fix = "run `NCCL_DEBUG=INFO vllm-ds4 allreduce soak`; in a container, use --ipc=host"
        text = f"{over} fails even without P2P: {outcome.fault}"
        yield Finding("collective", Status.FAIL, text, fix)
        return
    ours = probe("ours", _NO_P2P if broken or p2p_off else {})
    if ours.fault:
        fix = f"set PCIE_ALLREDUCE=0 to leave every sum to {stock}"
        yield Finding("all-reduce", Status.FAIL, f"ours fails: {ours.fault}", fix)
    else:
        yield Finding("all-reduce", Status.OK, f"ours sums exactly; {ours.results[0]}")


def _copies(outcome: Outcome, names: Sequence[str]) -> Finding:
    pairs = list(permutations(range(len(names)), 2))
    verdicts = {(source, target): verdict for source, target, verdict in outcome.results}

    def named(chosen: Sequence[tuple[int, int]]) -> str:
        listed = ", ".join(f"{names[a]}->{names[b]}" for a, b in chosen[:_MOST_SHOWN])
        return listed + f" and {len(chosen) - _MOST_SHOWN} more" * (len(chosen) > _MOST_SHOWN)

    def having(verdict: str) -> list[tuple[int, int]]:
        return [pair for pair in pairs if verdicts.get(pair) == verdict]

    faults = [f"copies {named(having(v))} {text}" for v, text in _FAULTS.items() if having(v)]
    if outcome.fault and (left := [pair for pair in pairs if pair not in verdicts]):
        faults.append(f"the copy {named(left[:1])} did not finish: {outcome.fault}")
    if faults:
        return Finding("p2p", Status.FAIL, "; ".join(faults), _TURN_OFF)
    if lacking := having("none"):
        where = "between any two GPUs" if lacking == pairs else f"for {named(lacking)}"
        return Finding("p2p", Status.OK, f"the driver offers none {where}; host memory is used")
    text = f"non-zero data arrives intact on all {len(pairs)} ordered pairs"
    return Finding("p2p", Status.OK, text)
