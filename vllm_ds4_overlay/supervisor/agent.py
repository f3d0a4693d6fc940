"""Owns one node's processes for one run. The supervisor starts it directly, or through ssh.

Orders come on stdin, reports go to stdout, and stderr is the command's log. It decides nothing
but this: when the supervisor is gone or unheard, the command ends.
"""

import io
import json
import os
import select
import signal
import sysconfig
import time
from dataclasses import replace

from vllm_ds4_overlay.base.heartbeat import describe_exit
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.launch.program import with_own_vllm
from vllm_ds4_overlay.supervisor import messages
from vllm_ds4_overlay.supervisor.activity import ActivityMonitor
from vllm_ds4_overlay.supervisor.heartbeats import HeartbeatReceiver
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS, Job, Order, Report, Stage
from vllm_ds4_overlay.supervisor.preflight import Preflight
from vllm_ds4_overlay.supervisor.sockets import claim
from vllm_ds4_overlay.supervisor.tree import Tree

# A scan reads every process on the host.
_SCAN_SECONDS, _IDLE_SCAN_SECONDS = 1.0, 20.0
# argparse's and our own for bad input, and a shell's for a command that it cannot run.
_REFUSALS = (2, 126, 127)
_STDIN, _STDOUT = 0, 1


class NodeAgent:
    def __init__(self, job: Job) -> None:
        if job.own_vllm:
            job = replace(job, argv=with_own_vllm(job.argv))
        self._job, self._order = job, Order()
        self._heartbeats, self._activity = HeartbeatReceiver(), ActivityMonitor()
        self._env = _environment(job) | {Variable.HEARTBEAT: self._heartbeats.name}
        self._claim = claim(job.key)
        self._preflight = Preflight(job, self._env)
        self._tree: Tree | None = None
        self._report = Report(Stage.WAITING)
        self._heard = self._scanned = time.monotonic()
        self._doubted, self._unread = True, b""
        self._grace: float | None = None  # set once it is time to stop

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._give_up())
        try:
            while self._grace is None:
                self._report = self._poll()
                # Never block on a stalled connection: noticing it is this process's main job.
                if select.select([], [_STDOUT], [], 0)[1]:
                    os.write(_STDOUT, messages.REPORT_PREFIX + messages.encode(self._report))
                self._listen(time.monotonic() + TICK_SECONDS)
        except BrokenPipeError:
            pass
        finally:
            self._preflight.cancel()
            if self._tree:
                self._tree.end(self._job.grace if self._grace is None else self._grace)

    def _give_up(self) -> None:
        self._grace = self._job.grace

    def _listen(self, until: float) -> None:
        beats = self._heartbeats.socket.fileno()
        while self._grace is None and (seconds := until - time.monotonic()) > 0:
            readable = select.select([_STDIN, beats], [], [], seconds)[0]
            if beats in readable:
                self._heartbeats.receive()
            if _STDIN in readable and self._read_orders():
                return
        silence = time.monotonic() - self._heard
        if self._job.silence_timeout and silence >= self._job.silence_timeout:
            self._give_up()

    def _read_orders(self) -> bool:
        """Reads the orders on stdin. True if there is something new to do at once."""
        if not (data := os.read(_STDIN, 65536)):
            self._give_up()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._order, self._heard = Order(**json.loads(line)), time.monotonic()
            if self._order.stop_within is not None:
                self._grace = self._order.stop_within
        return self._order.start and self._report.stage is Stage.PREPARED

    def _poll(self) -> Report:
        if self._tree:
            return self._watch(self._tree)
        self._claim = self._claim or claim(self._job.key)
        if self._claim is None:
            return Report(Stage.WAITING, "an earlier run is still being stopped")
        if self._report.stage is Stage.WAITING:
            return self._preflight.poll()
        if not (self._order.start and self._report.stage is Stage.PREPARED):
            return self._report
        try:
            self._tree = Tree(self._job.key, self._job.argv, self._env)
        except OSError as error:
            return Report(Stage.ENDED, f"the command cannot be run: {error}", misconfigured=True)
        return self._watch(self._tree)

    def _watch(self, tree: Tree) -> Report:
        status, processes, activity = tree.reap(), self._heartbeats.poll(), self._activity
        doubt = self._order.measure or any(
            process.silent or process.location for process in processes
        )
        # One more scan follows the last doubt, so that the tree is known as start-up left it.
        interval = _SCAN_SECONDS if doubt or self._doubted else _IDLE_SCAN_SECONDS
        if time.monotonic() - self._scanned >= interval:
            activity.sample(tree.scan(), processes)
            self._scanned, self._doubted = time.monotonic(), doubt
        report = Report(Stage.RUNNING, pid=tree.leader.pid, processes=processes)
        if status is not None:
            detail = describe_exit("the command", status)
            report = Report(Stage.ENDED, detail, status in _REFUSALS)
        report = replace(report, load=activity.load, api_load=activity.api_load)
        return replace(report, advance=activity.advance, effort=activity.effort)


def _environment(job: Job) -> dict[str, str]:
    env = dict(job.env)
    if job.remote:
        # Imported late: on the head it would add half to the supervisor's memory.
        from vllm_ds4_overlay.launch.command import inheritable

        env = inheritable(os.environ) | env
    env["PATH"] = os.pathsep.join([*os.get_exec_path(env), sysconfig.get_path("scripts")])
    return {"PYTHONUNBUFFERED": "1", **job.defaults, **env}


def main() -> None:
    # Unbuffered, so that no order is left where `select` cannot see it.
    if line := io.FileIO(_STDIN, closefd=False).readline():
        NodeAgent(messages.decode_job(line)).run()


if __name__ == "__main__":
    main()
