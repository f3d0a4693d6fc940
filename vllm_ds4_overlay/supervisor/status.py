"""A service's status. A running supervisor tells it itself; its file is for afterwards."""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import psutil

from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.supervisor import sockets
from vllm_ds4_overlay.supervisor.background import Writer, attempt
from vllm_ds4_overlay.supervisor.disk import FailureLog, state_folder, store
from vllm_ds4_overlay.supervisor.faults import Fault
from vllm_ds4_overlay.supervisor.log import Log
from vllm_ds4_overlay.supervisor.machine import Phase, State
from vllm_ds4_overlay.supervisor.messages import ProcessState, View
from vllm_ds4_overlay.supervisor.service import ApiAddress, ProfileFile, Service
from vllm_ds4_overlay.supervisor.sockets import Document
from vllm_ds4_overlay.supervisor.stderr import recent, warn
from vllm_ds4_overlay.supervisor.tree import started

FORMAT = 1
VERSION = version("vllm-ds4-overlay")  # of the code in this process, whatever is installed later
_WRITE_SECONDS, _TOUCH_SECONDS = 1.0, 10.0
LATE_SECONDS = 15.0  # a loop that has not turned for so long may be stuck
_SHOWN_LINES = 20
_LOG_SUFFIX = ".lines"
_FORGOTTEN_SECONDS = 3600  # after this, a service that has ended is shown only by name
# For other supervisors. An identity is a digest of secrets too, so `status` does not show it.
_PRIVATE = ("identity", "served", "leaving", "age", "peer", "profile_digest", "restart")


class StatusPublisher:
    def __init__(self, service: Service, is_leaving: Callable[[], bool]) -> None:
        self.service, self._is_leaving = service, is_leaving
        self._restart: Document | None = None
        self._path = state_folder() / f"{service.endpoint.key}.json"
        self._failures = FailureLog(self._path.with_suffix(".failure.log"))
        self.log_path = self._failures.path
        earlier = attempt(lambda: _read(self._path)) or {}
        self._failure = earlier.get("last_failure")
        self._served = earlier.get("served")  # the identity of the last service that answered
        self._written, self._updated = -_TOUCH_SECONDS, time.monotonic()
        self._phase, self._since = Phase.WAITING, _timestamp()
        self._finished: dict[str, int] = {}
        self._warned = False
        self._supervisor = {"pid": os.getpid(), "started": started(os.getpid())}
        self._writer = Writer(store)
        self._save(self._describe(State(), View(())))
        self._writer.put(self._path.with_suffix(_LOG_SUFFIX), "")
        self._listeners = [
            sockets.Listener(self._path.parent, service.endpoint.key, topic, describe)
            for topic, describe in ((sockets.STATUS, self.live), (sockets.LOG, recent.describe))
        ]

    @property
    def served_before(self) -> bool:
        return self._served == self.service.identity

    def live(self) -> Document:
        age = time.monotonic() - self._updated
        return self._document | {
            "leaving": self._is_leaving(),
            "age": age,
            "restart": self._restart,
        }

    def answer_restart(self, asked_at: float, restarts: int, refusal: str) -> None:
        """Answers whoever asked for a restart before `asked_at`, on the host's monotonic clock."""
        self._restart = {"asked_at": asked_at, "restarts": restarts, "refusal": refusal}

    def note_fault(self, fault: Fault) -> None:
        self._failure = {"at": _timestamp(), **vars(fault), "error": "", "log": None, "lines": []}

    def keep_logs(self, logs: Sequence[tuple[str, Log]], in_a_row: int) -> None:
        """Saves a failed run's logs once it has ended, as a traceback or a signal may come late."""
        assert self._failure is not None
        tails = [(name, list(log.tail)) for name, log in logs if log.tail]
        reason = self._failure["reason"]
        error = next((log.first_error for _, log in logs if log.first_error), "")
        deaths = [death for _, log in logs for death in list(log.deaths)]
        if self._failure["kind"] == "exit":
            named = {f"; {d[0].partition(': ')[2]}" for d in deaths if f"({d[1]})" in reason}
            reason += "".join(sorted(named))
        self._failure = self._failure | {
            "reason": reason,
            "error": error,
            "log": str(self.log_path),
            "lines": [line for _, tail in tails for line in tail[-_SHOWN_LINES:]],
        }
        kept = {line for _, tail in tails for line in tail}
        lines = [error] * bool(error) + [death[0] for death in deaths if death.string not in kept]
        for name, tail in tails:
            lines += [f"--- the last lines of {name}", *tail]
        text = self._failures.add(self._failure["at"], reason, lines, in_a_row)
        self._writer.put(self.log_path, text)

    def update(self, state: State, view: View, now: float) -> None:
        self._updated = time.monotonic()
        if state.phase is Phase.READY:
            self._served = self.service.identity
        if (error := self._writer.error) and not self._warned:
            warn(f"cannot write the status file, and going on without it: {error}")
            self._warned = True
        if state.phase is not self._phase:
            self._phase, self._since = state.phase, _timestamp()
        elif now - self._written < _WRITE_SECONDS:
            return
        document = self._describe(state, view)
        # The file's age says when a supervisor was killed or froze.
        if document != self._document or now - self._written >= _TOUCH_SECONDS:
            self._written = now
            self._save(document)

    def close(self) -> None:
        """Stops publishing. Call it while holding the lock: the next supervisor takes its names."""
        self._writer.put(self._path.with_suffix(_LOG_SUFFIX), json.dumps(recent.describe()))
        self._writer.flush()
        for listener in self._listeners:
            listener.close()

    def _save(self, document: Document) -> None:
        self._document = document
        self._writer.put(self._path, json.dumps(document))

    def _describe(self, state: State, view: View) -> Document:
        reported = [
            (node.name, process) for node in view.nodes for process in node.report.processes
        ]
        processes = [
            {
                "name": process.name,
                "rank": process.rank,
                "node": node,
                "pid": process.pid,
                "state": self._activity(process),
                "begun": process.begun,
                "finished": process.finished,
            }
            for node, process in reported
        ]
        self._finished = {process.name: process.finished for _, process in reported}
        profile = self.service.profile
        return {
            "format": FORMAT,
            "version": VERSION,
            "name": self.service.name,
            "profile": profile and profile.path,
            "profile_digest": profile and profile.digest,
            "url": self.service.endpoint.url,
            "state": state.phase,
            "detail": state.detail or (view.probe.detail if state.phase is Phase.READY else ""),
            "since": self._since,
            "supervisor": self._supervisor,
            "identity": self.service.identity,
            "served": self._served,
            "restarts": state.restarts,
            "restart_causes": state.causes,
            "nodes": [
                {"name": node.name, "state": node.report.stage, "pid": node.report.pid}
                for node in view.nodes
            ],
            "ranks": [process for process in processes if process["rank"] is not None],
            "engines": [process for process in processes if process["rank"] is None],
            "last_failure": self._failure,
        }

    def _activity(self, process: ProcessState) -> str:
        if process.exited or process.stopped or process.silent:
            return "exited" if process.exited else "frozen" if process.stopped else "silent"
        advanced = process.finished != self._finished.get(process.name, 0)
        return "working" if process.in_step or advanced else "idle"


def _timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _read(path: Path) -> Document | None:
    with contextlib.suppress(OSError, ValueError):
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and document.get("format") == FORMAT:
            return document if "supervisor" in document else None
    return None


def _files() -> list[Document]:
    return [
        document | {"age": time.time() - path.stat().st_mtime}
        for path in state_folder().glob("*.json")
        if (document := _read(path))
    ]


def key_of(document: Document) -> str:
    return ApiAddress.parse(document["url"]).key


def saved_log(document: Document) -> Document | None:
    """The log that a supervisor left as it ended."""
    with contextlib.suppress(ValueError):
        return json.loads((state_folder() / f"{key_of(document)}{_LOG_SUFFIX}").read_bytes())
    return None


def read_statuses(wanted: str | None = None, with_old: bool = False) -> list[Document]:
    """The statuses of the services with this name, profile, port or URL; the latest first.

    With none wanted, those that ended long ago are left out, unless `with_old` asks for them.
    """
    # Containers on the host's network hear each other, but each has its own process ids.
    live = [
        told | {"supervisor": told["supervisor"] | {"pid": told["peer"]}}
        for told in sockets.ask(folder=state_folder())
        if told.get("format") == FORMAT and told["peer"]
    ]
    found = {key_of(document): document for document in (*(attempt(_files) or ()), *live)}
    latest_first = sorted(found.values(), key=lambda document: document["age"])
    if wanted is not None:
        return [_checked(one) for one in latest_first if _matches(wanted, one)]
    checked = [(_checked(one), one["age"]) for one in latest_first]
    return [one for one, age in checked if with_old or one["running"] or age < _FORGOTTEN_SECONDS]


def _matches(wanted: str, document: Document) -> bool:
    if wanted.isdigit():
        return (
            ApiAddress.parse(f"localhost:{wanted}").port == ApiAddress.parse(document["url"]).port
        )
    if "://" in wanted or ("/" not in wanted and re.search(r":\d+$", wanted)):
        return ApiAddress.parse(wanted).key == key_of(document)
    is_file = os.path.isfile(wanted)  # noqa: PTH113  Path's own raises on a long word
    if not (is_file or "/" in wanted or wanted.endswith(".env")):
        return document["name"] == wanted
    meant = wanted if is_file or "/" in wanted else bundled("profiles") / wanted
    return bool(
        {*map(os.path.realpath, (wanted, meant))} & {*map(os.path.realpath, _paths(document))}
    )


def _paths(document: Document) -> list[str]:
    """A service's profile. Release 0.1.0 recorded only its name, but has it among its arguments."""
    if "version" in document:
        return [document["profile"]] if document["profile"] else []
    with contextlib.suppress(psutil.Error):
        if _lives(document):
            process = psutil.Process(document["supervisor"]["pid"])
            words = [word for word in process.cmdline() if Path(word).stem == document["name"]]
            return [str(Path(process.cwd(), word)) for word in words]
    return []


def _lives(document: Document) -> bool:
    return bool(started(document["supervisor"]["pid"]) == document["supervisor"]["started"])


def version_mismatch(document: Document) -> str:
    if document.get("version") == VERSION:
        return ""
    port = ApiAddress.parse(document["url"]).port
    return (
        f"its supervisor is of vllm-ds4 {document.get('version', '0.1.0')}, and {VERSION} is "
        f"installed; run `vllm-ds4 stop {port}`, and start it again"
    )


def stored_status(key: str) -> Document | None:
    """The file of a supervisor whose process is there, whether it answers or not."""
    document = attempt(lambda: _read(state_folder() / f"{key}.json"))
    return document if document and _lives(document) else None


def _checked(told: Document) -> Document:
    """Corrects a status whose writer has gone or hangs, since its "ready" proves nothing."""
    document = {name: value for name, value in told.items() if name not in _PRIVATE}
    running = document["state"] not in (Phase.STOPPED, Phase.FAILED)
    if running and not _lives(document):
        gone = {"state": "dead", "detail": "the supervisor was killed", "nodes": []}
        document, running = document | gone | {"ranks": [], "engines": []}, False
    elif running and ("peer" not in told or told["age"] > LATE_SECONDS):
        detail = f"the supervisor does not answer; its last news is {told['age']:.0f} s old"
        document |= {"state": "unknown", "detail": detail}
    return document | {
        "running": running,
        "healthy": document["state"] == Phase.READY,
        "mismatch": version_mismatch(told) if running else "",
        "profile_changed": running and _has_changed(told),
    }


def _has_changed(told: Document) -> bool:
    if not told.get("profile"):
        return False
    try:
        found = attempt(lambda: ProfileFile.read(Path(told["profile"])))
    except BadInputError:  # it is gone, or cannot be read
        return True
    return found is not None and found.digest != told["profile_digest"]


def render(document: Document) -> str:
    detail = f" ({document['detail']})" if document["detail"] else ""
    causes = ", ".join(f"{n} {cause}" for cause, n in document.get("restart_causes", {}).items())
    lines = [
        f"{document['name']} at {document['url']}",
        f"  state     {document['state']} since {document['since']}{detail}",
        f"  restarts  {document['restarts']}" + (f" ({causes})" if causes else ""),
    ]
    if profile := document.get("profile"):
        changed = " has changed; `vllm-ds4 restart` applies it" * document["profile_changed"]
        lines.append(f"  profile   {profile}{changed}")
    if document["mismatch"]:
        lines.append(f"  version   {document['mismatch']}")
    for process in (*document["engines"], *document["ranks"]):
        lines.append(
            "  {0:9} {state:8} {node}, pid {pid}, steps begun {begun}, finished {finished}".format(
                process["name"].removeprefix("the "), **process
            )
        )
    if document["healthy"] and not document["ranks"]:
        lines.append("  ranks     no heartbeat; judged by exits and probes")
    if failure := document["last_failure"]:
        lines.append(f"  last failure at {failure['at']}: {failure['reason']}")
        lines += [f"    {name}: {failure[name]}" for name in ("error", "log") if failure[name]]
    return "\n".join(lines)
