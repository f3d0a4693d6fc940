"""Every `DS4_*` environment variable. One that is empty counts as unset."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.values import did_you_mean, guess, option, read_switch


class Variable(StrEnum):
    # Users set these.
    LAYOUT = "DS4_LAYOUT"
    SPLIT_INDEXER = "DS4_SPLIT_INDEXER"
    AMPERE = "DS4_AMPERE"
    AMPERE_SELFTEST = "DS4_AMPERE_SELFTEST"
    SIM = "DS4_SIM"
    ALLOW_ZEROS = "DS4_ALLOW_ZEROS"
    DEFAULT_HOST = "DS4_DEFAULT_HOST"
    SUPERVISE = "DS4_SUPERVISE"  # followed by _ and an option of that command
    ALLREDUCE = "DS4_ALLREDUCE"
    ALLREDUCE_MIN_SIZE = "DS4_ALLREDUCE_MIN_SIZE"
    ALLREDUCE_MAX_SIZE = "DS4_ALLREDUCE_MAX_SIZE"
    ALLREDUCE_SINGLE_CHANNEL = "DS4_ALLREDUCE_SINGLE_CHANNEL"
    ALLREDUCE_P2P = "DS4_ALLREDUCE_P2P"
    ALLREDUCE_PLACEMENTS = "DS4_ALLREDUCE_PLACEMENTS"
    ALLREDUCE_RETUNE = "DS4_ALLREDUCE_RETUNE"
    ALLREDUCE_TIMEOUT = "DS4_ALLREDUCE_TIMEOUT"
    ALLREDUCE_STARTUP_TIMEOUT = "DS4_ALLREDUCE_STARTUP_TIMEOUT"
    ALLREDUCE_SELFTEST_TIMEOUT = "DS4_ALLREDUCE_SELFTEST_TIMEOUT"
    ALLREDUCE_CONNECT_TIMEOUT = "DS4_ALLREDUCE_CONNECT_TIMEOUT"
    # Our commands set these for the processes that they start.
    FLAG_SECRET = "DS4_FLAG_{}_SECRET"  # numbered from 1
    HEARTBEAT = "DS4_HEARTBEAT"
    NULL_GPU = "DS4_NULL_GPU"
    NULL_GPU_ALL_KERNELS = "DS4_NULL_GPU_ALL_KERNELS"
    NULL_GPU_JOURNAL = "DS4_NULL_GPU_JOURNAL"
    NULL_GPU_NODE = "DS4_NULL_GPU_NODE"

    def text(self, env: Mapping[str, str] = os.environ) -> str:
        return env.get(self, "").strip()

    def read[T](self, reader: Callable[[str], T], env: Mapping[str, str] = os.environ) -> T | None:
        """Parses it with one of the readers in `values`. A bad value is a `BadInputError`."""
        return option(self, self.text(env) or None, reader)

    def switch(self, env: Mapping[str, str] = os.environ) -> bool | None:
        """None if it is unset or `auto`."""
        return self.read(read_switch, env)

    def check_same(self, on_ranks: Sequence[object]) -> None:
        """Ranks that differ in it would wait for each other, or sum to nonsense."""
        if len(set(on_ranks)) > 1:
            raise BadInputError(f"{self} differs between ranks {on_ranks}; set it on every node")


# Names that hold a number or an option, and those that Kubernetes gives a service called ds4.
_PATTERNS = re.compile(
    rf"{Variable.FLAG_SECRET.format('[0-9]+')}|{Variable.SUPERVISE}_\w+"
    r"|\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_[0-9]+_\w+)"
)


def unknown_variables(env: Mapping[str, str] = os.environ) -> list[str]:
    """The `DS4_*` names that nothing of ours reads. One of ours misspelt is a `BadInputError`."""
    known = list(map(str, Variable))
    given = sorted(name for name, text in env.items() if name.startswith("DS4_") and text.strip())
    unknown = [name for name in given if name not in known and not _PATTERNS.fullmatch(name)]
    meant = {name: guess(name, known, likeness=0.88) for name in unknown}
    if slips := [f"{name}{did_you_mean(ours)}" for name, ours in meant.items() if ours]:
        raise BadInputError(f"there is no variable {' or '.join(slips)}; rename or unset it")
    return unknown
