"""Lets running requests end before a server that is well is stopped."""

from dataclasses import dataclass

from vllm_ds4_overlay.base.heartbeat import BEAT_SECONDS
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS, Stage
from vllm_ds4_overlay.supervisor.view import View

_QUIET_SECONDS = BEAT_SECONDS + 2 * TICK_SECONDS  # for a step to show in a view


@dataclass(frozen=True)
class Drain:
    seconds: int
    by_vllm: bool  # the command itself waits for its requests after SIGTERM


class Draining:
    """One stop's wait. Where vLLM does not wait by itself, SIGTERM is held back while it steps."""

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
