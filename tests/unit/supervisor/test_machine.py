"""The state machine against a model of its nodes, with a clock that the test moves."""

from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vllm_ds4_overlay.supervisor.faults import RESTART_CAUSES
from vllm_ds4_overlay.supervisor.machine import Draining, Phase, State, Verb, step
from vllm_ds4_overlay.supervisor.messages import (
    Answer,
    NodeView,
    Probe,
    ProcessState,
    Report,
    Stage,
    View,
)
from vllm_ds4_overlay.supervisor.policy import Drain, Policy

NEXT = {Verb.CONNECT: Stage.PREPARED, Verb.START: Stage.RUNNING, Verb.STOP: Stage.CLOSED}
POLICY = Policy()


class World:
    """Nodes obey after `lags[n]` seconds. Every action is checked against the order of restarts."""

    def __init__(self, lags=(0,), policy=POLICY):
        self.state, self.now, self.policy, self.lags = State(), 0, policy, lags
        self.stages, self.pending = [Stage.CLOSED] * len(lags), {}
        self.generation = [None] * len(lags)
        self.probe, self.processes, self.stop_requested = Probe(), (), False
        self.counters = dict.fromkeys(("advance", "load", "api_load", "effort"), 0)
        self.reports, self.facts = [0] * len(lags), [{} for _ in lags]
        self.mute, self.head_starts, self.restart_requested = set(), [], False

    def view(self):
        nodes = []
        for n, stage in enumerate(self.stages):
            self.reports[n] += n not in self.mute
            processes = self.processes if n == 0 and stage is Stage.RUNNING else ()
            report = Report(stage, facts=self.facts[n], processes=processes, **self.counters)
            nodes.append(NodeView(f"node {n}", report, self.reports[n]))
        restart, self.restart_requested = self.restart_requested, False
        return View(tuple(nodes), self.probe, self.stop_requested, restart)

    def tick(self, *rising):
        self.now += 1
        for name in rising:
            self.counters[name] += 1
        self.state, actions = step(self.state, self.view(), self.now, self.policy)
        for action in actions:
            self.check(action)
            if action.verb is Verb.CONNECT:  # as `Link.connect` does, before the agent answers
                self.stages[action.node] = Stage.WAITING
            if self.pending.get(action.node, (None,))[0] is not action.verb:
                # An agent that has not answered yet is killed, and not waited for.
                killed = action.verb is Verb.STOP and self.stages[action.node] is Stage.WAITING
                lag = 0 if killed else self.lags[action.node]
                self.pending[action.node] = (action.verb, self.now + lag)
        for n, (verb, due) in list(self.pending.items()):
            if due <= self.now:
                self.stages[n] = NEXT[self.pending.pop(n)[0]]
                self.generation[n] = self.state.restarts if verb is Verb.START else None
                self.head_starts += [self.now] if (n, verb) == (0, Verb.START) else []
        assert len(set(self.generation) - {None}) <= 1, "ranks of two runs at once"
        if self.state.phase in (Phase.BACKOFF, Phase.STOPPED, Phase.FAILED):
            assert set(self.stages) == {Stage.CLOSED}

    def check(self, action):
        if action.verb is Verb.START:
            assert not self.stop_requested
            assert set(self.stages) <= {Stage.PREPARED, Stage.RUNNING}
            assert action.node or set(self.stages[1:]) <= {Stage.RUNNING}
        elif action.verb is Verb.STOP and action.node:
            assert self.generation[0] is None, "a worker was stopped before the head"

    def until(self, *phases, limit=5000):
        """Returns the seconds that it took."""
        start = self.now
        while self.state.phase not in phases:
            assert self.now - start < limit, self.state
            self.tick()
        return self.now - start

    def serve(self):
        self.probe, self.processes = Probe(Answer.OK), ranks()
        self.until(Phase.READY)
        return self

    def notice(self):
        seconds = self.until(Phase.STOPPING)
        assert self.state.fault.kind in RESTART_CAUSES  # or the metrics would not count it
        return seconds, self.state.fault


def ranks(each=None, **second):
    """Three ranks and their engine, with changes to all, and to rank 1 alone."""
    base = {"world_size": 3, "begun": 8, "finished": 8, **(each or {})}
    return tuple(
        ProcessState(rank, **base | (second if rank == 1 else {})) for rank in (0, 1, 2, None)
    )


def busy(world, kind, seconds):
    """A healthy server, as it looks for a while."""
    done = world.processes[0].finished + 1
    waiting = {"begun": done + 1, "finished": done}
    for t in range(seconds):
        rising, world.probe = (), Probe(Answer.OK)
        if kind == "idle":
            world.processes = ranks({"begun": done, "finished": done})
        elif kind in ("saturated", "shedding load"):
            answer = Answer.TIMEOUT if kind == "saturated" else Answer.ERROR
            world.probe = Probe(answer, failures=t // 10)
            world.processes = ranks({"begun": done + t + 1, "finished": done + t})
        elif kind == "tokenizing":
            world.probe, rising = Probe(Answer.TIMEOUT, failures=t // 10), ("api_load",)
            world.processes = ranks({"begun": done, "finished": done})
        elif kind == "chunked prefill":
            chunk = done + t // 60
            world.processes = ranks({"begun": chunk + 1, "finished": chunk, "tokens": 8192})
        elif kind == "unchunked prefill":
            world.processes = ranks(waiting | {"tokens": 131072})
        elif kind == "a dummy step beside a prefill":
            dummy = ranks(waiting | {"replica": 1, "world_size": 6})
            world.processes = (*ranks(waiting | {"tokens": 131072, "world_size": 6}), *dummy)
        elif kind == "compiling in Python":
            world.processes = ranks(waiting, moves=world.now)
        elif kind == "compiling with the lock held":
            world.processes, rising = ranks(waiting, begun=done, silent=True), ("effort",)
        elif kind == "waiting for ranks out of sight":
            world.processes = ranks(waiting | {"world_size": 6})
        world.tick(*rising)
    world.probe = Probe(Answer.OK)
    world.processes = ranks({"begun": done + seconds + 1, "finished": done + seconds + 1})
    world.tick()


KINDS = (
    *("idle", "saturated", "shedding load", "tokenizing", "chunked prefill", "unchunked prefill"),
    *("compiling in Python", "compiling with the lock held", "waiting for ranks out of sight"),
    "a dummy step beside a prefill",
)
LAGS = st.lists(st.integers(0, 4), min_size=1, max_size=4)


@pytest.mark.parametrize("kind", KINDS)
def test_ten_busy_minutes_cause_no_restart(kind):
    world = World().serve()
    busy(world, kind, 600)
    assert (world.state.phase, world.state.restarts) == (Phase.READY, 0)


@settings(max_examples=40)
@given(LAGS, st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 100)), max_size=5))
def test_no_restart_without_a_fault(lags, history):
    world = World(lags).serve()
    for kind, seconds in history:
        busy(world, kind, seconds)
    assert (world.state.phase, len(world.head_starts)) == (Phase.READY, 1)


EVENTS = st.sampled_from(["exit", "mute", "close", "answer", "freeze", "restart", "wait"])


@given(LAGS, st.lists(st.tuples(EVENTS, st.integers(0, 3), st.integers(0, 40))), st.booleans())
@example([1], [("exit", 0, 1)], True)  # a stop while a node is connecting
def test_never_half_the_ranks(lags, events, stop):
    world = World(lags, Policy(max_restarts=3))
    for event, n, seconds in events:
        n %= len(lags)
        if event == "exit" and world.stages[n] is not Stage.CLOSED:
            world.stages[n] = Stage.ENDED
        elif event == "mute":
            world.mute ^= {n}
        elif event in ("close", "answer"):
            world.probe = Probe(Answer.OK) if event == "answer" else Probe(failures=9)
        elif event == "restart":
            world.restart_requested = True
        elif event == "freeze":
            world.processes = ranks(silent=True, stopped=True)
        for _ in range(seconds):
            world.tick()
    world.mute, world.processes, world.probe = set(), ranks(), Probe(Answer.OK)
    world.stop_requested = stop
    for _ in range(80):
        world.tick()
    if world.state.phase is Phase.READY:
        assert set(world.stages) == {Stage.RUNNING} and not stop
    else:
        assert set(world.stages) == {Stage.CLOSED}
        assert world.state.failures > 3 or (stop and world.state.phase is Phase.STOPPED)


INSIDE = {"begun": 9, "location": "all_reduce.py:1"}


@pytest.mark.parametrize(
    ("processes", "within", "words"),
    [
        (ranks(exited=True), 1, "rank 1 (pid 0) exited"),
        (ranks(failure="rank 0 sent nothing"), 1, "rank 0 sent nothing"),
        (ranks(silent=True, stopped=True), 31, "rank 1 (pid 0) is frozen"),
        (ranks(INSIDE, silent=True), 31, "rank 1 (pid 0) is frozen"),
        (ranks(INSIDE, begun=8), 31, "rank 1 (pid 0) never began step 9"),
        (ranks(INSIDE, location="moe.py:2"), 31, "s: rank 1 is at moe.py:2"),
        (ranks(INSIDE), 31, "rank 0 is at all_reduce.py:1, rank 1"),
        ((*ranks()[:3], ProcessState(None, 0, 3, 9, 8)), 31, "the engine waits"),
        ((*ranks()[:3], ProcessState(None, silent=True)), 31, "the engine (pid 0) is frozen"),
    ],
)
def test_a_fault_is_noticed_and_named(processes, within, words):
    world = World().serve()
    world.processes = processes
    seconds, fault = world.notice()
    assert seconds == within and words in fault.reason


def test_one_replica_at_work_does_not_hide_another_that_is_stuck():
    world = World().serve()
    stuck = tuple(replace(m, replica=1) for m in ranks(INSIDE | {"world_size": 6}))
    for t in range(31):
        world.processes = (*ranks({"begun": t + 1, "finished": t, "world_size": 6}), *stuck)
        world.tick()
    assert "rank 0 of replica 1" in world.state.fault.reason


def test_an_engine_that_spins_unheard_between_steps_is_ended_at_last():
    world = World().serve()
    world.processes = (*ranks()[:3], ProcessState(None, silent=True))
    while world.state.phase is Phase.READY and world.now < 4000:
        world.tick("effort")
    assert 3600 < world.now < 3700 and "the engine (pid 0) is frozen" in world.state.fault.reason


def test_ranks_that_poll_do_not_excuse_a_frozen_api():
    world = World().serve()
    world.probe = Probe(Answer.TIMEOUT, failures=3)
    for _ in range(31):
        world.tick("load")
    assert world.state.fault.kind == "probes"


def test_a_step_that_looks_busy_for_ever_is_ended_at_last():
    world = World().serve()
    world.processes = ranks(INSIDE)
    while world.state.phase is Phase.READY and world.now < 4000:
        world.tick("effort")
    assert "a step has lasted 3600 s" in world.state.fault.reason


@pytest.mark.parametrize(
    ("answer", "seconds"), [(Answer.CLOSED, 7), (Answer.ERROR, 31), (Answer.TIMEOUT, 31)]
)
def test_probes_must_fail_repeatedly(answer, seconds):
    world = World().serve()
    world.probe = Probe(answer, failures=2)
    for _ in range(60):
        world.tick()
    world.probe = Probe(Answer.OK)
    world.tick()
    world.probe = Probe(answer, failures=3)
    assert world.notice()[0] == seconds


@pytest.mark.parametrize(
    ("sign", "minutes"), [("advance", None), ("load", 60), (None, 10)], ids=str
)
def test_start_up_is_judged_by_its_progress(sign, minutes):
    world = World()
    world.until(Phase.STARTING)
    while world.state.phase is Phase.STARTING and world.now < 90 * 60:
        world.tick(*[sign] if sign else [])
    assert (world.now // 60 if world.state.fault else None) == minutes


def crash(world):
    """Returns the seconds of back-off."""
    world.stages[0] = Stage.ENDED
    world.until(Phase.BACKOFF, Phase.FAILED)
    return world.until(Phase.WAITING, Phase.FAILED)


@pytest.mark.parametrize("answers", [True, False])
def test_a_crash_loop_is_never_given_up_and_never_waits_over_a_minute(answers):
    world, waits = World(), []
    for _ in range(100):
        world.serve() if answers else world.until(Phase.STARTING)
        waits.append(crash(world))
    assert waits == [1, 5, 10, 20, 40, *[60] * 95]
    assert world.serve().state.restarts == 100


def test_a_restart_on_request_is_no_failure_and_cuts_a_backoff_short():
    world = World(policy=Policy(max_restarts=2, backoff=1000))
    for _ in range(5):
        world.serve().restart_requested = True
        assert world.until(Phase.WAITING) <= 3
    crash(world.serve())
    world.serve().stages[0] = Stage.ENDED
    world.until(Phase.BACKOFF)
    world.restart_requested = True
    assert world.until(Phase.WAITING) == 1
    assert world.state.causes == {"requested": 5, "exit": 2}


def test_a_restart_on_request_replaces_agents_that_wait_with_the_old_settings():
    world = World(lags=(0, 50))
    world.tick()
    world.restart_requested = True
    world.until(Phase.BACKOFF, limit=60)


@pytest.mark.parametrize(("busy_seconds", "waited"), [(0, 2), (20, 21), (100, 60)])
def test_a_server_that_cannot_drain_runs_on_while_it_steps_up_to_a_limit(busy_seconds, waited):
    world, draining = World().serve(), Draining(Drain(60, by_vllm=False), 0)
    now = 0
    while draining.grace(world.view(), now) is None:
        if (now := now + 1) < busy_seconds:
            world.processes = ranks({"begun": 8 + now, "finished": 8 + now})
    assert now == waited


def test_a_long_backoff_is_not_cut_short():
    assert Policy(backoff=600).delay(9) == 600


@pytest.mark.parametrize("known_good", [True, False])
def test_a_refusal_is_final_only_for_settings_that_have_never_served(known_good):
    refusal = Report(Stage.WAITING, "/mnt/model is not there", misconfigured=True)
    state, view = State(known_good=known_good), View((NodeView("head", refusal),))
    for now in range(1000):
        state, _ = step(state, view, now, POLICY)
    assert state.phase is (Phase.WAITING if known_good else Phase.STOPPING)


def test_a_crash_loop_is_given_up_on_request():
    world = World(policy=Policy(max_restarts=5))
    assert [crash(world.serve()) for _ in range(6)] == [1, 5, 10, 20, 40, 0]
    assert world.state.phase is Phase.FAILED and not world.state.misconfigured


def test_rare_faults_are_no_crash_loop():
    world = World()
    for _ in range(8):
        busy(world.serve(), "idle", 600)
        assert crash(world) == 1


def test_nodes_that_come_to_differ_are_waited_for():
    world = World((0, 0)).serve()
    world.facts[1] = {"vllm": "0.36.1"}
    crash(world)
    for _ in range(100):
        world.tick()
    assert world.state.phase is Phase.WAITING and "0.36.1 on node 1" in world.state.detail
    world.facts[0] = world.facts[1]
    assert len(world.serve().head_starts) == 2


def test_the_wait_for_a_peer_can_be_limited():
    world = World((0, 1000), Policy(peer_timeout=50))
    assert world.until(Phase.FAILED) < 60 and "node 1" in world.state.detail
