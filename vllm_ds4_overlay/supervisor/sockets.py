"""How a supervisor or an agent knows that it is the only one, and how a supervisor is asked.

An abstract socket has the scope of a port, across users and folders. It goes with its owner, and
needs no disk.
"""

import contextlib
import errno
import json
import os
import re
import socket
import struct
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

Document = dict[str, Any]
CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_ANSWER_SECONDS = 5.0
STATUS, LOG = "status", "log"  # what a supervisor tells, each on a socket of its own
_SOCKET = r" @(vllm-ds4-{}-([0-9a-f]{{8}})-([0-9a-f]{{8}}))$"


def _digest(name: object) -> str:
    return f"{zlib.crc32(os.fsencode(str(name))):08x}"


def _bind(name: str) -> socket.socket | None:
    bound = socket.socket(socket.AF_UNIX)
    try:
        bound.bind(f"\0{name}")
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return bound


def claim(name: str) -> socket.socket | None:
    """Takes a lock that ends with this process. None if another process has it."""
    return _bind(_lock_name(name))


def holds(process: psutil.Process, name: str) -> bool:
    """Whether the kernel lists this lock among the process's sockets."""
    return any(held.laddr == f"@{_lock_name(name)}" for held in process.net_connections("unix"))


def _lock_name(name: str) -> str:
    """Every release has used this name, so it also identifies an older supervisor."""
    return f"vllm-ds4-{name[-60:]}-{_digest(name)}"


def _peer(connection: socket.socket) -> tuple[int, bool]:
    """The other end's process id, which is 0 in another container, and whether it is trusted."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    pid, uid, _ = CREDENTIALS.unpack(peer)
    return pid, uid in (0, os.geteuid())


class Listener:
    """Tells the status to whoever connects. Other users learn only the state."""

    def __init__(
        self, folder: Path, key: str, topic: str, describe: Callable[[], Document]
    ) -> None:
        self._describe, self._closing = describe, False
        self._socket = _bind(f"vllm-ds4-{topic}-{_digest(folder)}-{_digest(key)}")
        self._thread = threading.Thread(target=self._serve, args=[self._socket], daemon=True)
        if self._socket:
            self._socket.listen()
            self._thread.start()

    def close(self) -> None:
        if self._socket:
            self._closing = True
            self._socket.shutdown(socket.SHUT_RDWR)  # this ends the thread's wait
            self._thread.join()
            self._socket.close()

    def _serve(self, listening: socket.socket) -> None:
        while not self._closing:
            with contextlib.suppress(OSError), listening.accept()[0] as connection:
                document = self._describe()
                told = document if _peer(connection)[1] else {"state": document.get("state")}
                connection.settimeout(1)
                connection.sendall(json.dumps(told).encode())


def ask(folder: Path | None = None, key: str | None = None, topic: str = STATUS) -> list[Document]:
    """The answers of the running supervisors that have this state folder, or this service."""
    bound = Path("/proc/net/unix").read_text(errors="replace")
    listed = re.findall(_SOCKET.format(topic), bound, re.MULTILINE)
    names = {
        name
        for name, its_folder, its_key in listed
        if (folder is None or its_folder == _digest(folder))
        and (key is None or its_key == _digest(key))
    }
    return [document for name in sorted(names) if (document := _ask(name))]


def _ask(name: str) -> Document | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        try:
            connection.connect(f"\0{name}")
            with connection.makefile("rb") as stream:
                document = json.load(stream)
        except (OSError, ValueError):
            return None
        pid, is_trusted = _peer(connection)
    if not isinstance(document, dict):
        return None
    if is_trusted and document.keys() != {"state"}:
        return document | {"peer": pid}
    return {"state": str(document.get("state"))}
