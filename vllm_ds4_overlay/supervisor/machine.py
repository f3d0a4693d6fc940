"""The supervisor's decisions: `step` maps a state, a view and the time to a state and actions.

    WAITING -> LAUNCHING -> STARTING -> READY
       ^           |           |          |
    BACKOFF <------+-------STOPPING <-----+        STOPPING also leads to STOPPED and FAILED

Actions are repeated until the view shows their effect, so carrying one out twice must be harmless.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from vllm_ds4_overlay.base.heartbeat import BEAT_SECONDS
from vllm_ds4_overlay.supervisor.faults import REQUESTED, Fault, Memory, find_fault
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS, Answer, NodeView, Stage, View
from vllm_ds4_overlay.supervisor.policy import Drain, Policy

HEAD = 0
_RECONNECT_SECONDS = 2.0
_QUIET_SECONDS = BEAT_SECONDS + 2 * TICK_SECONDS  # for a step to show in a view


class Phase(StrEnum):
    WAITING = "waiting"  # for peers, addresses and agreement; nothing runs
    LAUNCHING = "launching"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    STOPPED = "stopped"
    FAILED = "failed"


class Verb(StrEnum):
    CONNECT = "connect"
    START = "start"
    STOP = "stop"


@dataclass(frozen=True)
class Action:
    verb: Verb
    node: int
    grace: float = 0.0


@dataclass(frozen=True)
class State:
    phase: Phase = Phase.WAITING
    since: float = 0.0
    detail: str = ""
    fault: Fault | None = None  # what ended this run
    causes: Mapping[str, int] = field(default_factory=dict)  # restarts, by their fault's kind
    failures: int = 0  # in a row
    has_served: bool = False
    # These settings have served, under this supervisor or the one before. A refusal then comes
    # from the host, such as a mount that is late, and may pass.
    known_good: bool = False
    misconfigured: bool = False
    reconnect_at: float = 0.0
    memory: Memory = field(default_factory=dict)

    @property
    def restarts(self) -> int:
        return sum(self.causes.values())

    @property
    def failure(self) -> Fault | None:
        """What ended this run, unless a user did."""
        return None if self.fault and self.fault.kind == REQUESTED else self.fault

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.STOPPED, Phase.FAILED)

    def enter(self, phase: Phase, now: float, detail: str = "") -> "State":
        return replace(self, phase=phase, since=now, detail=detail, memory={})


Step = tuple[State, list[Action]]


def step(state: State, view: View, now: float, policy: Policy) -> Step:
    if state.finished:
        return state, []
    if view.stop_requested and state.phase is not Phase.STOPPING:
        state = replace(state.enter(Phase.STOPPING, now, "asked to stop"), fault=None)
    if view.restart_requested:  # it also cuts a back-off short
        state = replace(state, failures=0)
        if state.phase not in (Phase.STOPPING, Phase.BACKOFF):
            state, _ = _fail(state, Fault(REQUESTED, "asked to restart"), now)
    if state.phase is Phase.STOPPING:
        return _stop(state, view, now, policy)
    if state.phase is Phase.WAITING:
        return _wait(state, view, now, policy)
    if state.phase is not Phase.BACKOFF:
        return _watch(state, view, now, policy)
    if now - state.since < policy.delay(state.failures):
        return state, []
    assert state.fault is not None
    causes = Counter(state.causes) + Counter([state.fault.kind])
    return replace(state.enter(Phase.WAITING, now), fault=None, causes=causes), []


def _wait(state: State, view: View, now: float, policy: Policy) -> Step:
    pending = [node for node in view.nodes if node.report.stage is not Stage.PREPARED]
    difference = "" if pending else differences(view.nodes)
    if not pending and not difference:
        return state.enter(Phase.LAUNCHING, now), []
    heard = [node for node in pending if node.report.stage is not Stage.CLOSED]  # or it is old news
    wrong = [node for node in heard if node.report.misconfigured]
    told = [f"{node.name}: {node.report.detail}" for node in wrong or heard if node.report.detail]
    detail = difference or "; ".join(told) or state.detail
    if (difference or wrong) and not state.known_good:
        return _fail(replace(state, misconfigured=True), Fault("configuration", detail), now)
    if policy.peer_timeout is not None and now - state.since >= policy.peer_timeout:
        reason = f"still waiting after {policy.peer_timeout:g} s for {detail or pending[0].name}"
        return _fail(state, Fault("peers", reason), now)
    actions = [Action(Verb.STOP, n) for n in view.at(Stage.ENDED)]
    if now >= state.reconnect_at:
        # An agent gathers its facts once, so new ones are needed to see a difference put right.
        actions += [Action(Verb.STOP, n) for n in view.at(Stage.PREPARED) if difference]
        actions += [Action(Verb.CONNECT, n) for n in view.at(Stage.CLOSED)]
        state = replace(state, reconnect_at=now + _RECONNECT_SECONDS)
    return replace(state, detail=detail), actions


def differences(nodes: Sequence[NodeView]) -> str:
    """Says which facts differ between nodes. Such ranks hang, or compute something else."""
    head = nodes[HEAD].report.facts
    found = [
        f"{name} is {head.get(name, 'unset')} on {nodes[HEAD].name} "
        f"and {node.report.facts.get(name, 'unset')} on {node.name}"
        for node in nodes
        for name in sorted({*head, *node.report.facts})
        if head.get(name) != node.report.facts.get(name)
    ]
    return f"the nodes differ: {'; '.join(found)}. Make them the same" if found else ""


def _watch(state: State, view: View, now: float, policy: Policy) -> Step:
    memory, fault = find_fault(state.memory, view, state.phase is Phase.READY, now, policy)
    if fault:
        stable = state.phase is Phase.READY and now - state.since >= policy.stable_after
        return _fail(replace(state, failures=1 if stable else state.failures + 1), fault, now)
    state = replace(state, memory=memory)
    if state.phase is Phase.LAUNCHING:
        if not (prepared := view.at(Stage.PREPARED)):
            return state.enter(Phase.STARTING, now), []
        return state, [Action(Verb.START, n) for n in [n for n in prepared if n != HEAD] or [HEAD]]
    if state.phase is Phase.STARTING and view.probe.answer is Answer.OK:
        return replace(state.enter(Phase.READY, now), has_served=True, known_good=True), []
    return state, []


def _fail(state: State, fault: Fault, now: float) -> Step:
    return replace(state.enter(Phase.STOPPING, now, fault.reason), fault=fault), []


def _stop(state: State, view: View, now: float, policy: Policy) -> Step:
    fault = state.fault
    if left := view.at(*set(Stage) - {Stage.CLOSED}):
        grace = policy.fault_stop_timeout if state.failure else policy.stop_timeout
        return state, [Action(Verb.STOP, n, grace) for n in ([HEAD] if HEAD in left else left)]
    if fault is None or view.stop_requested:
        return state.enter(Phase.STOPPED, now, "asked to stop"), []
    # Only now are the logs complete, which may show an exit to be a refusal of the settings.
    refused = not state.known_good and any(node.report.misconfigured for node in view.nodes)
    if state.misconfigured or refused:
        return replace(state.enter(Phase.FAILED, now, fault.reason), misconfigured=True), []
    if fault.kind == "peers":
        return state.enter(Phase.FAILED, now, fault.reason), []
    if policy.max_restarts is not None and state.failures > policy.max_restarts:
        detail = f"{state.failures} failed runs in a row; the last: {fault.reason}"
        return state.enter(Phase.FAILED, now, detail), []
    state = replace(state, reconnect_at=now)
    when = f"in {delay:g} s" if (delay := policy.delay(state.failures)) else "now"
    return state.enter(Phase.BACKOFF, now, f"restarting {when}"), []


class Draining:
    """Lets requests end. Where vLLM does not wait by itself, SIGTERM is held while it steps."""

    def __init__(self, drain: Drain, now: float) -> None:
        self._drain, self._deadline = drain, now + drain.seconds
        self._steps, self._stepped_at = -1, now

    def grace(self, view: View, now: float) -> float | None:
        """The time to add between the head's SIGTERM and SIGKILL. None while it is to run on."""
        if self._drain.by_vllm:
            return self._drain.seconds
        steps = sum(process.begun for process in view.processes)
        if steps != self._steps or any(process.in_step for process in view.processes):
            self._steps, self._stepped_at = steps, now
        is_whole = len(view.at(Stage.RUNNING)) == len(view.nodes)
        is_working = view.processes and now - self._stepped_at < _QUIET_SECONDS
        return None if is_whole and is_working and now < self._deadline else 0.0
