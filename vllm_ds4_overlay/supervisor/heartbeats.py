"""Receives the heartbeats of the processes in an agent's tree."""

import contextlib
import json
import os
import socket
import time

import psutil

from vllm_ds4_overlay.base.heartbeat import BEAT_SECONDS, Beat
from vllm_ds4_overlay.supervisor.messages import ProcessState
from vllm_ds4_overlay.supervisor.sockets import CREDENTIALS
from vllm_ds4_overlay.supervisor.tree import is_alive

_SILENT_SECONDS = 4 * BEAT_SECONDS
_LARGEST_BEAT_BYTES = 4096


class HeartbeatReceiver:
    def __init__(self) -> None:
        self.name = f"vllm-ds4-heartbeat-{os.urandom(16).hex()}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.bind(f"\0{self.name}")  # abstract: no file to clean up, no disk to fill
        self._processes: dict[int, psutil.Process] = {}
        self._beats: dict[str, tuple[Beat, int, float]] = {}

    def receive(self) -> None:
        """Takes one beat. The kernel names its sender, and only our descendants are believed."""
        room = socket.CMSG_SPACE(CREDENTIALS.size)
        data, [(_, _, credentials)], _, _ = self.socket.recvmsg(_LARGEST_BEAT_BYTES, room)
        pid = CREDENTIALS.unpack(credentials)[0]
        if pid not in self._processes:
            try:
                process = psutil.Process(pid)
                if all(parent.pid != os.getpid() for parent in process.parents()):
                    return
            except psutil.Error:
                return
            self._processes[pid] = process
        try:
            beat = Beat(**json.loads(data))
        except (ValueError, TypeError):  # a command may have another release of this package
            return
        self._beats[beat.name] = (beat, pid, time.monotonic())

    def poll(self) -> tuple[ProcessState, ...]:
        # A transport fails when a peer exits, and the exit is then the cause to report.
        alarm = any(beat.failure for beat, _, _ in self._beats.values())
        return tuple(self._state(*self._beats[name], alarm) for name in sorted(self._beats))

    def _state(self, beat: Beat, pid: int, heard: float, alarm: bool) -> ProcessState:
        process, age = self._processes[pid], time.monotonic() - heard
        stopped = exited = False
        if alarm or age > BEAT_SECONDS * 1.2:  # a beat on time is proof enough, and cheaper
            exited = not is_alive(process)
            with contextlib.suppress(psutil.NoSuchProcess):
                stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        silent = age > _SILENT_SECONDS
        return ProcessState(**vars(beat), pid=pid, silent=silent, stopped=stopped, exited=exited)
