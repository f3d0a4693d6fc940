"""The supervisor's end of one node: it starts the agent, sends orders and holds its reports."""

import contextlib
import io
import json
import os
import re
import subprocess
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

from vllm_ds4_overlay.base.heartbeat import describe_exit
from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.supervisor import messages
from vllm_ds4_overlay.supervisor.log import Log
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS, NodeView, Order, Report, Stage
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.service import ServiceNode
from vllm_ds4_overlay.supervisor.tree import KILL_SECONDS, kill_leftovers

_ANSWER_SECONDS = 30
_SSH_FAILED = 255
_SSH_REFUSAL = re.compile(
    r"Permission denied|Host key verification failed|[Bb]ad configuration|Can't open user config"
)
_NO_CONTAINER = re.compile(
    r"No such container|[Cc]ontainer \S+ is (not running|restarting)|Cannot connect to the Docker"
)


class Link:
    """The connection to one agent. Other threads call `changed` when there is news to act on."""

    def __init__(self, node: ServiceNode, policy: Policy, changed: Callable[[], None]) -> None:
        self.node, self._policy, self._changed = node, policy, changed
        self.log = Log(f"[{node.name}] " if node.job.remote else "", node.secrets)
        self._process: Any = None
        self._threads: list[threading.Thread] = []
        self._report, self._reports = Report(Stage.CLOSED), 0
        self._order, self._sent_at = Order(), 0.0
        self._seen = (0, 0.0)  # a number of reports, and when it was first seen
        self._kill_at = float("inf")
        self._closed = True

    def connect(self, now: float) -> None:
        pipe = subprocess.PIPE
        # In its own session, so that Ctrl-C reaches only the supervisor, which stops in order.
        self._process = process = subprocess.Popen(
            self.node.agent, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self._report, self._closed, self._seen = Report(Stage.WAITING), False, (0, now)
        for reader, stream in (
            (self._read_reports, process.stdout),
            (self._read_log, process.stderr),
        ):
            self._threads.append(threading.Thread(target=reader, args=(stream,), daemon=True))
            self._threads[-1].start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):
            process.stdin.write(messages.encode(self.node.job))
            process.stdin.flush()
        os.set_blocking(process.stdin.fileno(), False)

    def start(self, now: float) -> bool:
        """Orders the start. False if that has been done before."""
        if self._order.start:
            return False
        self._send(replace(self._order, start=True), now)
        return True

    def stop(self, grace: float, now: float) -> bool:
        """Orders the stop. False if that has been done before, or nothing was started."""
        if self._order.stop_within is not None:
            return False
        self._send(replace(self._order, stop_within=grace), now)
        # An agent that is cut off ends its own processes, and the next one waits for that.
        answering = self._reports and now - self._seen[1] < self._policy.stall_timeout * 0.75
        self._kill_at = now + (grace + KILL_SECONDS + 5 if answering else 0)
        self._changed()
        return self._order.start

    def end(self) -> None:
        """Ends an agent that was never told to start, and waits for it."""
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._close()

    def poll(self, now: float, measure: bool) -> NodeView:
        if not self._closed:
            if self._reports != self._seen[0]:
                self._seen = (self._reports, now)
            if now - self._sent_at >= 2 * TICK_SECONDS:
                self._send(replace(self._order, measure=measure), now)
            if now >= self._kill_at:
                self._process.kill()
            if self._process.poll() is not None and self._order.stop_within is not None:
                self._close()
        report = self._report
        if not self._closed and not self._reports and now - self._seen[1] > _ANSWER_SECONDS:
            report = replace(report, detail="its agent does not answer; compare the versions")
        if self._process and self._process.returncode is not None:
            report = replace(
                self._exit_report(), stage=Stage.CLOSED if self._closed else Stage.ENDED
            )
        return NodeView(self.node.name, self._redacted(report), self._reports, self.log.new_lines)

    def _redacted(self, report: Report) -> Report:
        """Hides the secrets in a report, whose text goes on to the log, the status and systemd."""
        if not (report.detail or report.warnings):
            return report
        detail, *warnings = (
            redact(t, self.node.secrets) for t in (report.detail, *report.warnings)
        )
        return replace(report, detail=detail, warnings=warnings)

    def _send(self, order: Order, now: float) -> None:
        self._order, self._sent_at = order, now
        with contextlib.suppress(OSError):  # a dead or stalled agent shows in its reports
            os.write(self._process.stdin.fileno(), messages.encode(order))

    def _close(self) -> None:
        if self._order.start and self._process.returncode and not self.node.job.remote:
            kill_leftovers(self.node.job.key)
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._closed = True

    def _exit_report(self) -> Report:
        while self._threads:
            self._threads.pop().join(timeout=0.5)  # a survivor may hold the log open
        report, status = self._report, self._process.returncode
        if report.stage is Stage.ENDED:
            return replace(report, misconfigured=report.misconfigured or self.log.refused)
        if self._reports and status == 0 and self._order.stop_within is not None:
            return Report(Stage.ENDED)
        if self._reports:
            if self.node.job.remote and status != 0:
                return Report(Stage.ENDED, "the connection was lost")
            return Report(Stage.ENDED, describe_exit("its agent", status))
        said = self.log.tail[-1] if self.log.tail else "it printed nothing"
        if status == _SSH_FAILED or status < 0:
            return Report(Stage.ENDED, said, bool(_SSH_REFUSAL.search(said)))
        if _NO_CONTAINER.search(said):  # it may be starting, as after a reboot
            return Report(Stage.ENDED, said)
        advice = "Install this version of vllm-ds4-overlay there, or set --remote-python"
        return Report(Stage.ENDED, f"cannot run the agent: {said}. {advice}", misconfigured=True)

    def _read_reports(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if text := line.partition(messages.REPORT_PREFIX)[2]:
                    with contextlib.suppress(json.JSONDecodeError):  # the last may be cut short
                        earlier, self._report = self._report, messages.decode_report(text)
                        self._reports += 1
                        if earlier.stage is not self._report.stage:
                            self._changed()
        self._process.wait()
        self._changed()

    def _read_log(self, stream: IO[bytes]) -> None:
        with io.TextIOWrapper(stream, encoding="utf-8", errors="replace") as text:
            # What ssh says while a peer is away is shown once, as the reason for waiting.
            self.log.follow(text, is_quiet=lambda: not self._order.start)
