"""The loop that polls the nodes, asks the state machine, and does what it says."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.supervisor.background import in_background
from vllm_ds4_overlay.supervisor.control import RESTART_SIGNAL
from vllm_ds4_overlay.supervisor.link import Link
from vllm_ds4_overlay.supervisor.machine import HEAD, Action, Draining, Phase, State, Verb, step
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS, Answer, Probe, View
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.prober import Prober
from vllm_ds4_overlay.supervisor.rereading import reread
from vllm_ds4_overlay.supervisor.service import Service
from vllm_ds4_overlay.supervisor.status import StatusPublisher
from vllm_ds4_overlay.supervisor.stderr import say, warn
from vllm_ds4_overlay.supervisor.systemd import Notifier
from vllm_ds4_overlay.supervisor.takeover import take_over

# Time for which the supervisor itself did not run says nothing about the service.
_LONGEST_TICK_SECONDS = 2.0


def supervise(service: Service, policy: Policy, read: Callable[[], Service]) -> None:
    """Keeps the service alive until asked to stop, unless it already runs. Raises on giving up.

    `read` gives the service as its profile is then, for a restart that a user asks for.
    """
    notifier, signals = Notifier(), _Signals()
    if lock := take_over(service, notifier, lambda: signals.stop_requested):
        with lock, contextlib.ExitStack() as stack:
            status = StatusPublisher(service, lambda: signals.stop_requested)
            stack.callback(status.close)
            try:
                if service.metrics:  # imported only now, since most supervisors do without
                    from vllm_ds4_overlay.supervisor.metrics import serve_metrics

                    stack.enter_context(serve_metrics(*service.metrics, status.live))
            except BadInputError as error:
                status.update(State(Phase.FAILED, detail=str(error)), View(()), 0.0)
                raise
            _Supervisor(service, policy, notifier, signals, status, read).run()


class _Signals:
    """Lets a signal or another thread cut the loop's sleep short."""

    def __init__(self) -> None:
        self.stop_requested = self.restart_requested = False
        self.stop_signal = ""
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._request_stop)
        signal.signal(RESTART_SIGNAL, self._request_restart)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def sleep(self) -> None:
        if select.select([self._woken], [], [], TICK_SECONDS)[0]:
            os.read(self._woken, 4096)

    def _request_stop(self, number: int, _: object) -> None:
        self.stop_signal = signal.Signals(number).name
        self.stop_requested = True
        self.wake()

    def _request_restart(self, *_: object) -> None:
        self.restart_requested = True
        self.wake()


class _Supervisor:
    def __init__(
        self,
        service: Service,
        policy: Policy,
        notifier: Notifier,
        signals: _Signals,
        status: StatusPublisher,
        read: Callable[[], Service],
    ) -> None:
        self._service, self._policy, self._notifier = service, policy, notifier
        self._signals, self._wake, self._status = signals, signals.wake, status
        self._links = [Link(node, policy, self._wake) for node in service.nodes]
        self._prober: Prober | None = None
        self._warned: set[str] = set()
        self._drain: Draining | None = None
        self._read, self._next = read, service  # the next run's
        self._reading: tuple[float, Future[Service]] | None = None

    def run(self) -> None:
        state, now, last = State(known_good=self._status.served_before), 0.0, time.monotonic()
        while not state.finished:
            before, last = last, time.monotonic()
            now += min(last - before, _LONGEST_TICK_SECONDS)
            earlier, view = state, self._poll(state, now)
            state, actions = step(state, view, now, self._policy)
            self._follow(earlier, state, now)
            if state.phase is Phase.WAITING:  # a restart may have brought other settings
                state = replace(state, known_good=self._status.served_before)
            for action in actions:
                self._act(action, view, now)
            self._status.update(state, view, now)
            summary = f"{state.phase} {state.detail}".strip()
            self._notifier.alive(summary, state.has_served, state.phase is Phase.STOPPING)
            if state.phase is earlier.phase:
                self._signals.sleep()
        if state.phase is Phase.FAILED:
            raise self._giving_up(state)

    def _poll(self, state: State, now: float) -> View:
        probe = self._prober.latest if self._prober else Probe()
        measure = state.phase is not Phase.READY or probe.answer is not Answer.OK
        nodes = tuple(link.poll(now, measure) for link in self._links)
        for warning in (f"{node.name}: {text}" for node in nodes for text in node.report.warnings):
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)
        if stop_signal := self._signals.stop_signal:
            self._signals.stop_signal = ""
            say(f"asked to stop, by {stop_signal}")
        return View(nodes, probe, self._signals.stop_requested, self._may_restart(state))

    def _may_restart(self, state: State) -> bool:
        """True once for each request, when the profile has been read again and found good."""
        if self._reading is None and self._signals.restart_requested:
            self._signals.restart_requested = False
            say("asked to restart")
            asked_at, is_serving = time.monotonic(), state.phase in (Phase.STARTING, Phase.READY)
            job = partial(reread, self._service, self._read, self._policy, is_serving)
            self._reading = asked_at, (future := in_background(job))
            future.add_done_callback(lambda _: self._wake())
        if self._reading is None or not self._reading[1].done():
            return False
        (asked_at, future), self._reading, refusal = self._reading, None, ""
        try:
            self._next = future.result()
        except (Ds4Error, OSError) as error:
            say(f"not restarting: {(refusal := str(error))}")
        self._status.answer_restart(asked_at, state.restarts, refusal)
        return not refusal

    def _act(self, action: Action, view: View, now: float) -> None:
        link = self._links[action.node]
        if action.verb is Verb.CONNECT:
            self._links[action.node] = link = Link(link.node, self._policy, self._wake)
            link.connect(now)
        elif action.verb is Verb.START:
            if link.start(now):
                say(f"starting {link.node.name}")
        else:
            more = self._drain.grace(view, now) if self._drain and action.node == HEAD else 0.0
            if more is not None and link.stop(action.grace + more, now):
                say(f"stopping {link.node.name}")

    def _follow(self, earlier: State, state: State, now: float) -> None:
        """Does what goes with a change of phase."""
        if state.phase is earlier.phase:
            if state.phase is Phase.WAITING and state.detail != earlier.detail:
                say(f"waiting: {state.detail}")
            return
        if self._prober and state.phase is not Phase.READY:
            self._prober.close()
            self._prober = None
        if earlier.phase is Phase.STOPPING and earlier.failure:
            self._status.keep_logs(
                [(link.node.name, link.log) for link in self._links], state.failures
            )
        self._drain = None
        if state.phase is Phase.WAITING:  # no agent runs
            self._service = self._status.service = self._next
            self._links = [Link(node, self._policy, self._wake) for node in self._service.nodes]
        elif earlier.phase is Phase.READY and not state.failure:
            self._drain = Draining(self._service.drain, now)
        elif state.phase is Phase.STARTING:
            self._prober = Prober(self._service.endpoint, self._policy, self._wake)
        elif state.phase is Phase.READY:
            for link in self._links:
                link.log.serving()
            say(f"ready at {self._service.endpoint.url}")
        elif state.phase is Phase.STOPPING and state.failure:
            self._status.note_fault(state.failure)
            if earlier.phase is not Phase.WAITING:
                say(f"FAULT: {state.failure.reason}")
        elif state.phase is Phase.BACKOFF and state.failure:
            say(f"{state.detail}; the last log lines are in {self._status.log_path}")
        elif state.phase is Phase.STOPPED:
            say("stopped")

    def _giving_up(self, state: State) -> Ds4Error:
        message = f"giving up: {state.detail}"
        if state.failures:
            cause = next((link.log.first_error for link in self._links if link.log.first_error), "")
            message += f" ({cause})" if cause else ""
            message += f"\nThe last log lines are in {self._status.log_path}"
        return BadInputError(message) if state.misconfigured else Ds4Error(message)
