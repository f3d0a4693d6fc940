"""Run by scripts/bench-supervisor. The service is a simulated `vllm serve` at TP3."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.support.supervisor.harness import CLI, Supervised, complete, in_flight, living, until
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin import heartbeat
from vllm_ds4_overlay.plugin.hooks import Hook

IDLE_SECONDS = 40


class Bare:
    def call(self, name, *args):
        getattr(self, name)(*args)

    def step(self, *_):
        pass

    execute_model = sample_tokens = take_draft_token_ids = execute_dummy_batch = step


def heartbeat_cost():
    """A step is two calls in a rank, and one turn of the engine's loop."""
    os.environ[Variable.HEARTBEAT] = f"vllm-ds4-bench-{os.getpid()}"
    heartbeat._heartbeat = heartbeat.Heartbeat(0, 0, 1, None)
    del os.environ[Variable.HEARTBEAT]
    bare, batch = Bare(), SimpleNamespace(total_num_scheduled_tokens=1)
    sides = {
        "rank": lambda: (bare.call("execute_model", batch), bare.call("sample_tokens")),
        "engine": lambda: (bare.step(), bare.step()),
    }

    def microseconds():
        return [min(timeit.repeat(side, number=1000, repeat=200)) * 1000 for side in sides.values()]

    before = microseconds()
    heartbeat._count_steps(bare)
    for name, wrapper in (("call", heartbeat._finish), ("step", heartbeat._engine_step)):
        Hook(f"{__name__}:Bare.{name}", wrapper=wrapper, reason="", until="").apply()
    for name, old, new in zip(sides, before, microseconds(), strict=True):
        print(f"heartbeat in the {name:6} {new - old:5.2f} us a step")


def idle_cost(service):
    supervisor = psutil.Process(service.process.pid)
    both = [supervisor, *supervisor.children()]
    time.sleep(3)
    before = sum(sum(process.cpu_times()[:2]) for process in both)
    time.sleep(IDLE_SECONDS)
    used = sum(sum(process.cpu_times()[:2]) for process in both) - before
    rss = " + ".join(f"{process.memory_info().rss / 1e6:.1f}" for process in both)
    print(f"idle supervisor and agent: {used / IDLE_SECONDS:.2%} of a core, {rss} MB resident")


def time_fault(service, name, fault):
    old, earlier = service.tree(), service.status()["last_failure"]
    start = time.monotonic()
    fault()
    failure = service.wait(lambda status: status["last_failure"] != earlier)["last_failure"]
    noticed = time.monotonic()
    until(lambda: not living(old))
    gone = time.monotonic()
    print(f"{name:14} noticed in {noticed - start:5.2f} s, all gone {gone - noticed:4.1f} s later")
    print(f"{'':14} {failure['reason']}")


def time_command(service, *words):
    start = time.monotonic()
    service.run(*words).check_returncode()
    print(f"{' '.join(words):18} {time.monotonic() - start:5.2f} s")


def main(folder):
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    heartbeat_cost()
    with Supervised(folder) as service:  # vLLM offers no way to close its port and live
        service.start(*service.stand_in()).ready()
        time_fault(service, "closed port", lambda: service.do("close"))
    subprocess.run([CLI, "tiny", folder / "tiny"], check=True, capture_output=True)
    with Supervised(folder) as service:
        service.start("simulator", f"MODEL={folder}/tiny", f"PORT={service.port}")
        frozen = psutil.Process(service.ready(ranks=3)["ranks"][1]["pid"])
        idle_cost(service)
        in_flight(service)
        time_fault(service, "frozen rank", frozen.suspend)
        for n, (name, group) in enumerate((("rank exits", "ranks"), ("API exits", "nodes")), 1):
            victim = psutil.Process(service.ready(n, ranks=3)[group][0]["pid"])
            complete(service, 4)
            time_fault(service, name, victim.kill)
        service.ready(3, ranks=3)
        for command in ("status", "logs", "restart", "restart --no-wait"):
            time_command(service, *command.split())
        service.ready(5, ranks=3)
        time_command(service, "stop")
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="ds4-") as scratch:
        main(Path(scratch))
