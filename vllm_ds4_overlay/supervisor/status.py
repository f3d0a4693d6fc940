"""The status file: written by the supervisor, and read by `vllm-ds4 status`."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.supervisor.judge import Fault
from vllm_ds4_overlay.supervisor.log import Log, write
from vllm_ds4_overlay.supervisor.machine import Phase, State
from vllm_ds4_overlay.supervisor.messages import Member
from vllm_ds4_overlay.supervisor.places import replace_file, state_folder
from vllm_ds4_overlay.supervisor.service import Endpoint, Service
from vllm_ds4_overlay.supervisor.tree import started
from vllm_ds4_overlay.supervisor.view import View

FORMAT = 1
_WRITE_SECONDS, _TOUCH_SECONDS, _STALE_SECONDS = 1.0, 10.0, 45.0
_SHOWN_LINES = 20
Document = dict[str, Any]


class StatusFile:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._path = state_folder() / f"{service.endpoint.key}.json"
        self.log_path = self._path.with_suffix(".failure.log")
        self._failure = (_read(self._path) or {}).get("last_failure")
        self._document: Document = {}
        self._written = -_TOUCH_SECONDS
        self._phase, self._since = Phase.WAITING, _timestamp()
        self._finished: dict[str, int] = {}
        self._warned = False
        self._identity = {"pid": os.getpid(), "started": started(os.getpid())}
        try:
            self._save(self._describe(State(), View(())))
        except OSError as error:
            raise BadInputError(
                f"cannot write the status file ({error}): set XDG_STATE_HOME to a writable folder"
            ) from None

    def note_fault(self, fault: Fault) -> None:
        self._failure = {"at": _timestamp(), **vars(fault), "error": "", "log": None, "lines": []}

    def keep_logs(self, logs: Sequence[tuple[str, Log]]) -> None:
        """Once the failed run has ended, since a traceback can come after the fault."""
        assert self._failure is not None
        tails = [(name, list(log.tail)) for name, log in logs if log.tail]
        self._failure = self._failure | {
            "error": next((log.first_error for _, log in logs if log.first_error), ""),
            "log": str(self.log_path),
            "lines": [line for _, tail in tails for line in tail[-_SHOWN_LINES:]],
        }
        text = [f"{self._failure['at']} {self._failure['reason']}", self._failure["error"]]
        for name, tail in tails:
            text += [f"--- the last lines of {name}", *tail]
        with self._tolerating():
            replace_file(self.log_path, "\n".join(text) + "\n")

    def update(self, state: State, view: View, now: float) -> None:
        if state.phase is not self._phase:
            self._phase, self._since = state.phase, _timestamp()
        elif now - self._written < _WRITE_SECONDS:
            return
        document = self._describe(state, view)
        # The file's age tells a frozen supervisor from a quiet one.
        if document != self._document or now - self._written >= _TOUCH_SECONDS:
            self._written = now
            with self._tolerating():
                self._save(document)

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # a full disk must not end the service
            if not self._warned:
                write(f"vllm-ds4: warning: cannot write the status file: {error}")
            self._warned = True

    def _save(self, document: Document) -> None:
        replace_file(self._path, json.dumps(document))
        self._document = document

    def _describe(self, state: State, view: View) -> Document:
        members = [(node.name, member) for node in view.nodes for member in node.report.members]
        processes = [
            {
                "name": member.name,
                "rank": member.rank,
                "node": node,
                "pid": member.pid,
                "state": self._activity(member),
                "begun": member.begun,
                "finished": member.finished,
            }
            for node, member in members
        ]
        self._finished = {member.name: member.finished for _, member in members}
        return {
            "format": FORMAT,
            "name": self._service.name,
            "url": self._service.endpoint.url,
            "state": state.phase,
            "detail": state.detail or (view.probe.detail if state.phase is Phase.READY else ""),
            "since": self._since,
            "supervisor": self._identity,
            "restarts": state.restarts,
            "nodes": [
                {"name": node.name, "state": node.report.stage, "pid": node.report.pid}
                for node in view.nodes
            ],
            "ranks": [process for process in processes if process["rank"] is not None],
            "engines": [process for process in processes if process["rank"] is None],
            "last_failure": self._failure,
        }

    def _activity(self, member: Member) -> str:
        if member.exited or member.stopped or member.silent:
            return "exited" if member.exited else "frozen" if member.stopped else "silent"
        advanced = member.finished != self._finished.get(member.name, 0)
        return "working" if member.in_step or advanced else "idle"


def _timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _read(path: Path) -> Document | None:
    with contextlib.suppress(OSError, ValueError):
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and document.get("format") == FORMAT:
            return document if "supervisor" in document else None
    return None


def read_statuses(wanted: str | None = None) -> list[Document]:
    """Of the services with this name, profile, port or URL; the latest first."""
    found = []
    for path in state_folder().glob("*.json"):
        if (document := _read(path)) and (wanted is None or _matches(wanted, document, path)):
            found.append((written := path.stat().st_mtime, _checked(document, written)))
    return [document for _, document in sorted(found, key=lambda pair: -pair[0])]


def _matches(wanted: str, document: Document, path: Path) -> bool:
    if "://" in wanted or wanted.rpartition(":")[2].isdigit():
        url = f"localhost:{wanted}" if wanted.isdigit() else wanted
        return Endpoint.parse(url).key == path.stem
    return document["name"] in (wanted, Path(wanted).stem)


def _checked(document: Document, written: float) -> Document:
    """A file that says "ready" proves nothing once its writer has gone."""
    supervisor = document["supervisor"]
    running = document["state"] not in (Phase.STOPPED, Phase.FAILED)
    if running and started(supervisor["pid"]) != supervisor["started"]:
        gone = {"state": "dead", "detail": "the supervisor was killed", "nodes": []}
        document, running = document | gone | {"ranks": [], "engines": []}, False
    elif running and (age := time.time() - written) > _STALE_SECONDS:
        document = document | {"state": "unknown", "detail": f"no news for {age:.0f} s"}
    return document | {"running": running, "healthy": document["state"] == Phase.READY}


def render(document: Document) -> str:
    detail = f" ({document['detail']})" if document["detail"] else ""
    lines = [
        f"{document['name']} at {document['url']}",
        f"  state     {document['state']} since {document['since']}{detail}",
        f"  restarts  {document['restarts']}",
    ]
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
