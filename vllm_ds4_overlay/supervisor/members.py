"""Receives the heartbeats of the processes in a keeper's tree."""

import contextlib
import json
import os
import socket
import time

import psutil

from vllm_ds4_overlay.supervisor.beat import PULSE_SECONDS, Beat
from vllm_ds4_overlay.supervisor.messages import Member
from vllm_ds4_overlay.supervisor.sockets import CREDENTIALS
from vllm_ds4_overlay.supervisor.tree import is_alive

_SILENT_SECONDS = 4 * PULSE_SECONDS
_LARGEST_BEAT_BYTES = 4096


class Members:
    def __init__(self) -> None:
        self.name = f"vllm-ds4-heartbeat-{os.urandom(16).hex()}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.bind(f"\0{self.name}")
        self._processes: dict[int, psutil.Process] = {}
        self._beats: dict[str, tuple[Beat, int, float]] = {}

    def receive(self) -> None:
        """The kernel names the sender, and only our own descendants are believed."""
        room = socket.CMSG_SPACE(CREDENTIALS.size)
        data, [(_, _, credentials)], _, _ = self.socket.recvmsg(_LARGEST_BEAT_BYTES, room)
        pid = CREDENTIALS.unpack(credentials)[0]
        with contextlib.suppress(psutil.Error, ValueError, TypeError):
            if pid not in self._processes:
                process = psutil.Process(pid)
                if all(parent.pid != os.getpid() for parent in process.parents()):
                    return
                self._processes[pid] = process
            beat = Beat(**json.loads(data))
            self._beats[beat.name] = (beat, pid, time.monotonic())

    def look(self) -> tuple[Member, ...]:
        # A transport fails when a peer exits, and the exit is then the cause to report.
        alarm = any(beat.failure for beat, _, _ in self._beats.values())
        return tuple(self._member(*self._beats[name], alarm) for name in sorted(self._beats))

    def _member(self, beat: Beat, pid: int, heard: float, alarm: bool) -> Member:
        process, age = self._processes[pid], time.monotonic() - heard
        stopped = exited = False
        if alarm or age > PULSE_SECONDS * 1.2:  # a beat on time is proof enough, and cheaper
            exited = not is_alive(process)
            with contextlib.suppress(psutil.NoSuchProcess):
                stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        silent = age > _SILENT_SECONDS
        return Member(**vars(beat), pid=pid, silent=silent, stopped=stopped, exited=exited)
