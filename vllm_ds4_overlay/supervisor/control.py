"""What `stop`, `restart` and `logs` do.

They signal a process only if the kernel says that it holds the service's lock. An id in a file may
be another program's by now.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

import psutil

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.supervisor import sockets
from vllm_ds4_overlay.supervisor.background import attempt
from vllm_ds4_overlay.supervisor.disk import state_folder
from vllm_ds4_overlay.supervisor.machine import Phase
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS
from vllm_ds4_overlay.supervisor.sockets import Document
from vllm_ds4_overlay.supervisor.status import LATE_SECONDS, key_of, read_statuses, saved_log
from vllm_ds4_overlay.supervisor.tree import is_alive

RESTART_SIGNAL = signal.SIGUSR1
_SILENT_SECONDS = 90.0  # longer than a stop takes without a drain
Progress = Callable[[str], None]


def choose(wanted: str | None) -> Document:
    """The one running service that is meant; if none runs, the one that ended last."""
    if not (found := read_statuses(wanted, with_old=True)):
        raise BadInputError(
            f"no record of {wanted or 'any supervised service'} in {state_folder()}; "
            "`vllm-ds4 status` lists them"
        )
    running = [one for one in found if one["running"]]
    # The profile that the user means may be the one that has ended.
    namesakes = {one.get("profile") for one in found if one["name"] == wanted} - {None}
    if len(running) > 1 or len(namesakes) > 1:
        listed = ", ".join(
            f"{one.get('profile') or one['name']} at {one['url']}"
            for one in (found if len(namesakes) > 1 else running)
        )
        raise BadInputError(f"several services could be meant; give a path or a port: {listed}")
    return (running or found)[0]


def stop(status: Document, progress: Progress) -> None:
    """Returns once the supervisor has ended, which it does after every rank."""
    supervisor = _signal(status, signal.SIGTERM, signal.SIGCONT)
    for _ in _answers(status, supervisor, progress):
        pass


def restart(status: Document, progress: Progress, wait: bool) -> None:
    """Has the profile read again, and every rank restarted. It can wait for the API to answer."""
    if status["mismatch"]:  # the signal would kill the first supervisors
        raise Ds4Error(f"{status['url']} was left alone: {status['mismatch']}")
    asked_at, first = time.monotonic(), None
    for now in _answers(status, _signal(status, RESTART_SIGNAL, signal.SIGCONT), progress):
        if not now["restart"] or now["restart"]["asked_at"] < asked_at:
            continue
        if (first := first or now["restart"])["refusal"]:
            raise BadInputError(f"{first['refusal']}\nNothing was restarted.")
        if not wait:
            return
        if now["restarts"] <= first["restarts"]:
            status = now  # a failure until here is not the new run's
        elif now["state"] == Phase.READY:
            return
        elif _failed_at(now) != _failed_at(status):
            reason = now["last_failure"]["reason"]
            raise Ds4Error(f"the start failed: {reason}\nThe supervisor goes on trying.")
    raise Ds4Error("the supervisor has ended; `vllm-ds4 status` says why")


def _answers(
    status: Document, supervisor: psutil.Process, progress: Progress
) -> Iterator[Document]:
    """Yields the supervisor's status until it has ended. Raises if it hangs."""
    heard, shown = time.monotonic(), ""
    while is_alive(supervisor):
        now = _ask(status)
        if now and now["peer"] == supervisor.pid and now["age"] < LATE_SECONDS:
            heard = time.monotonic()
            yield now
            earlier, shown = shown, f"{now['state']} {now['detail']}".strip()
            if shown != earlier and now["state"] != Phase.READY:
                progress(shown)
        elif time.monotonic() - heard > _SILENT_SECONDS:
            raise Ds4Error(f"the supervisor hangs; end it with `kill -9 {supervisor.pid}`")
        time.sleep(TICK_SECONDS / 5)


def log_lines(status: Document, count: int, follow: bool) -> Iterator[str]:
    """The log's last lines and, with `follow`, new ones until the supervisor ends."""
    seen = None
    while True:
        live = _ask(status, sockets.LOG)
        if not (log := live or attempt(lambda: saved_log(status))):
            if seen is None:
                if status["mismatch"]:
                    raise Ds4Error(
                        f"the log of {status['url']} is out of reach: {status['mismatch']}"
                    )
                failure = status["last_failure"] or {}
                last = f"; its last failure is in {failure['log']}" if failure.get("log") else ""
                raise Ds4Error(f"the supervisor was killed or hangs, and its log is lost{last}")
            return
        new = count if seen is None else log["count"] - seen
        if new < 0:  # another supervisor has taken the port
            return
        if seen is not None and new > len(log["lines"]):
            yield f"vllm-ds4: {new - len(log['lines'])} lines went by too fast to show"
        yield from log["lines"][max(0, len(log["lines"]) - new) :]
        if not (live and follow):
            return
        seen = log["count"]
        time.sleep(TICK_SECONDS)


def _failed_at(status: Document) -> str | None:
    return (status["last_failure"] or {}).get("at")


def _ask(status: Document, topic: str = sockets.STATUS) -> Document | None:
    answers = sockets.ask(state_folder(), key_of(status), topic)
    return next((answer for answer in answers if answer.get("peer")), None)


def _signal(status: Document, *numbers: signal.Signals) -> psutil.Process:
    if not status["running"]:
        raise Ds4Error(f"{status['url']} is not running; start it with `vllm-ds4 supervise`")
    try:
        supervisor = psutil.Process(status["supervisor"]["pid"])
        if not sockets.holds(supervisor, key_of(status)):
            raise Ds4Error(
                f"process {supervisor.pid} is not the supervisor of {status['url']}, "
                "and was left alone"
            )
        with contextlib.suppress(psutil.NoSuchProcess):  # the first signal may end it
            for number in numbers:
                supervisor.send_signal(number)
    except psutil.Error as error:
        raise Ds4Error(f"cannot signal the supervisor of {status['url']}: {error}") from None
    return supervisor
