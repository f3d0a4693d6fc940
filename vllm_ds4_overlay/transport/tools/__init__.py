"""The soak and the benchmark, and the ways to launch their ranks. No server imports these."""

from typing import Literal, NamedTuple


class LaunchMode(NamedTuple):
    summary: str
    gpus: Literal["none", "one", "each"] = "none"
    threads: bool = False


LAUNCH_MODES = {
    "gpus": LaunchMode("processes with a GPU each", "each"),
    "streams": LaunchMode("streams on one GPU", "one", threads=True),
    "one-gpu": LaunchMode("processes taking turns on one GPU", "one"),
    "cpu": LaunchMode("CPU processes"),
    "cpu-threads": LaunchMode("CPU threads", threads=True),
}
