"""What a start does when its port already has a supervisor."""

import socket
import time
from collections.abc import Callable

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.supervisor import sockets
from vllm_ds4_overlay.supervisor.machine import Phase
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS
from vllm_ds4_overlay.supervisor.service import Service
from vllm_ds4_overlay.supervisor.status import LATE_SECONDS, stored_status, version_mismatch
from vllm_ds4_overlay.supervisor.stderr import say
from vllm_ds4_overlay.supervisor.systemd import Notifier

_ENDING = (Phase.STOPPING, Phase.STOPPED, Phase.FAILED)
_SILENT_SECONDS = 60.0
_POLLS = 3  # in a row: a signal that was sent just before this start may not have arrived yet


def take_over(
    service: Service, notifier: Notifier, stop_requested: Callable[[], bool]
) -> socket.socket | None:
    """The service's lock, once an old supervisor has let go. None if there is nothing to do."""
    url, key = service.endpoint.url, service.endpoint.key
    heard, staying, said = time.monotonic(), 0, False
    while (lock := sockets.claim(key)) is None and not stop_requested():
        answers = [told for told in sockets.ask(key=key) if told.get("age", 0) < LATE_SECONDS]
        if not answers and (stored := stored_status(key)) and version_mismatch(stored):
            answers = [stored]  # the first supervisors had no socket to answer on
        if other := next(iter(answers), None):
            heard = time.monotonic()
        elif time.monotonic() - heard > _SILENT_SECONDS:
            raise BadInputError(
                f"{url} has a supervisor that does not answer, and nothing was started. "
                "It may be frozen: stop it first"
            )
        stays = other is not None and not (other.get("leaving") or other["state"] in _ENDING)
        staying = staying + 1 if stays else 0
        if other and staying >= _POLLS:
            _leave_to(other, service, notifier)
            return None
        if not stays and not said:
            say(f"waiting for the old supervisor of {url} to stop")
            said = True
        notifier.alive("waiting for the old supervisor", has_served=False)
        time.sleep(TICK_SECONDS)
    return lock


def _leave_to(other: sockets.Document, service: Service, notifier: Notifier) -> None:
    who = f"pid {other['supervisor']['pid']}" if "supervisor" in other else "another user's"
    found = f"{service.endpoint.url} already has a supervisor ({who}, {other['state']})"
    if "supervisor" in other and (mismatch := version_mismatch(other)):
        raise BadInputError(f"{found}, and nothing was started: {mismatch}")
    if other.get("identity") != service.identity:
        raise BadInputError(
            f"{found} with another command or other settings, and nothing was started. "
            "Stop it first, or use another port"
        )
    if notifier.under_systemd:  # a unit that ended well would not be there when the other goes
        raise BadInputError(f"{found} outside this unit. Stop it, and the unit takes over")
    say(f"{found} with the same settings; see `vllm-ds4 status`")
