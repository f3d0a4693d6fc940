"""What `serve` checks before it starts, as a program that `supervise` runs on every node.

It reads a request on stdin, and reports the failures and the warnings.
"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from vllm_ds4_overlay.base.child import report
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.values import home_expanded
from vllm_ds4_overlay.launch.checks import command_problems
from vllm_ds4_overlay.launch.command import Launch, launch_of, read_deployment
from vllm_ds4_overlay.launch.deployment import Deployment
from vllm_ds4_overlay.launch.entries import Entry, Layer
from vllm_ds4_overlay.launch.flags import command_line
from vllm_ds4_overlay.launch.profile import Profile
from vllm_ds4_overlay.supervisor.messages import Checks

# These look for what a running server has taken.
_NEED_A_FREE_HOST = ("port", "shm", "memory")


@dataclass(frozen=True)
class _Request:
    words: list[str]  # a whole command; or, beside a profile, the flags that set none of its keys
    name: str = ""
    # The profile as the head read it, since a worker has neither its files nor its variables.
    entries: list[Entry] | None = None
    beside_server: bool = False  # the server that this launch is to replace still runs

    def as_checks(self) -> Checks:
        return Checks(__name__, json.dumps(TypeAdapter(_Request).dump_python(self, mode="json")))


def checks_of_command(argv: Sequence[str]) -> Checks:
    return _Request(list(argv)).as_checks()


def checks_of_node(deployment: Deployment, node: int) -> Checks:
    left_out = ("extra_args", "node_rank", "api_key" if node else "")
    entries = [
        replace(entry, value=home_expanded(entry.value))
        for (_, name), entry in deployment.profile.entries.items()
        if name not in left_out
    ]
    if node:  # a worker has no API, and so needs no key
        own = {"NODE_RANK": str(node), "ALLOW_NO_KEY": "1"}
        entries += [Entry(key, value, "the supervisor", Layer.FLAGS) for key, value in own.items()]
    return _Request(command_line(deployment.options), deployment.profile.name, entries).as_checks()


def _launch(request: _Request) -> Launch:
    profile = Profile(request.name, {}).overridden(request.entries or ())
    return launch_of(read_deployment(profile, request.words))


def main() -> None:
    from vllm_ds4_overlay.launch.doctor.checkup import Host, quick_checks

    request = TypeAdapter(_Request).validate_python(json.load(sys.stdin))
    found: dict[str, list[str]] = {"fail": [], "warn": []}
    try:
        if request.entries is None:
            found["fail"] += command_problems(os.environ, request.words)
        else:
            host = replace(Host.of(_launch(request)), beside_server=request.beside_server)
            for one in quick_checks(host):
                is_moot = request.beside_server and one.check in _NEED_A_FREE_HOST
                if one.status in found and not is_moot:
                    found[one.status].append(f"{one.check}: {one.text} (fix: {one.fix})")
    except (Ds4Error, OSError) as error:
        found["fail"].append(" ".join(str(error).split()))
    report(found)


if __name__ == "__main__":
    main()
