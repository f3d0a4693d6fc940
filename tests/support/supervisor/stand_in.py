"""A cheap real server for the supervisor to keep: real processes, a real port, real heartbeats.

    stand_in.py PORT FOLDER [--ranks N] [--headless]

It notes each start and stop in FOLDER/events, and obeys GET /do/<what>. It does not stop while
FOLDER/linger exists. Ranks step through the plugin's own wrapper; only vLLM is missing.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from types import SimpleNamespace

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.plugin import heartbeat

BURN = "import sys, time\nend = time.time() + float(sys.argv[1])\nwhile time.time() < end: pass"


def rank_main(rank, size, pipe, barrier):
    state = SimpleNamespace(deaf=False, broken=False)

    def check():
        if state.broken:
            raise Ds4Error(f"all-reduce call 7 failed on rank {rank}: rank 0 sent nothing")

    def call(batch):
        if rank == 1 and what == "hang":
            threading.Event().wait()
        if rank == 1 and what.startswith("compile"):
            subprocess.run([sys.executable, "-c", BURN, what.partition("-")[2]])
        barrier.wait()

    heartbeat._heartbeat = heartbeat.Heartbeat(rank, 0, size, check)
    while what := pipe.recv():
        state.broken = rank == 1 and what == "break"
        if not (rank == 1 and what == "skip"):
            batch = SimpleNamespace(total_num_scheduled_tokens=1)
            heartbeat._finish(heartbeat._begin_forward, call, batch)


def misbehave(folder):
    """An orphan in a session of its own, a stopped child, and shared memory with no tracker."""
    deaf = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"
    subprocess.run(["setsid", "--fork", sys.executable, "-c", deaf, str(folder)])
    stopped = subprocess.Popen([sys.executable, "-c", deaf, str(folder)])
    stopped.send_signal(signal.SIGSTOP)
    multiprocessing.resource_tracker.register = lambda *_: None
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return SharedMemory(create=True, size=4096)


def main(port, folder, *flags):
    role = "worker" if "--headless" in flags else "head"

    if "--enforce-eager" in flags:
        sys.exit("errors.BadInputError: this stand-in refuses --enforce-eager")

    def note(event):
        with Path(folder, "events").open("a") as events:
            events.write(f"{event} {role} {os.getpid()}\n")

    size = int(flags[flags.index("--ranks") + 1]) if "--ranks" in flags else 0
    pipes, barrier = [], size and multiprocessing.Barrier(size)
    for rank in range(size):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=rank_main, args=(rank, size, theirs, barrier)).start()
        pipes.append(ours)

    def stop(*_):
        note("stop")
        while Path(folder, "linger").exists():
            time.sleep(0.05)
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    state = SimpleNamespace(status=200, segment=None)
    if "--misbehave" in flags:
        state.segment = misbehave(folder)
        Path(folder, "segment").write_text(state.segment.name)
    print(f"the {role} was given the token {os.environ.get('HF_TOKEN')}")
    note("start")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            what = self.path.removeprefix("/do/")
            key = os.environ.get("VLLM_API_KEY")
            if what == "/v1/models" and self.headers["Authorization"] != f"Bearer {key}":
                self.send_response(401)
            else:
                self.send_response(state.status if what.startswith("/") else 200)
            self.end_headers()
            if what == "exit":
                print("RuntimeError: CUBLAS_STATUS_INTERNAL_ERROR")
                os._exit(0)
            elif what == "close":
                server.shutdown()
            elif what == "fail":
                state.status = 503
            elif what == "detach":
                child = ["sh", "-c", 'echo $$ > "$0"; exec sleep 600', f"{folder}/detached"]
                subprocess.run(["setsid", "--fork", *child])
            elif what == "shout":
                print(("x" * 99 + "\n") * 5000)
            elif not what.startswith("/"):
                for pipe in pipes:
                    pipe.send(what)

        def log_message(self, *_):
            pass

    if role == "head":
        with ThreadingHTTPServer(("127.0.0.1", int(port)), Handler) as server:
            server.serve_forever(0.05)
    time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
