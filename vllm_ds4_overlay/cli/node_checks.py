"""What `serve` checks before it starts, as a program that `supervise` runs on every node.

It reads a request on stdin, and prints the failures and the warnings as one line of JSON.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from vllm_ds4_overlay.errors import Ds4Error
from vllm_ds4_overlay.launch.command import read_serving
from vllm_ds4_overlay.launch.entries import Entry, Layer
from vllm_ds4_overlay.launch.profile import Profile
from vllm_ds4_overlay.launch.values import home_expanded
from vllm_ds4_overlay.supervisor.messages import Checks


@dataclass(frozen=True)
class _Request:
    """The profile as the head read it, since a worker has neither its file nor its variables."""

    name: str
    entries: list[Entry]
    flags: list[str]


def checks_of(profile: Profile, flags: Sequence[str], node: int) -> Checks:
    entries = [
        replace(entry, value=home_expanded(entry.value))
        for (_, name), entry in profile.entries.items()
        if not (node and name == "api_key")
    ]
    if node:  # a worker has no API, and so needs no key
        entries.append(Entry("ALLOW_NO_KEY", "1", "the supervisor", Layer.FLAGS))
        flags = [*flags, "--node-rank", str(node)]
    request = _Request(profile.name, entries, list(flags))
    return Checks(__name__, json.dumps(TypeAdapter(_Request).dump_python(request, mode="json")))


def main() -> None:
    from vllm_ds4_overlay.doctor.checkup import Subject, quick_checks
    from vllm_ds4_overlay.doctor.finding import Status

    request = TypeAdapter(_Request).validate_python(json.load(sys.stdin))
    found: dict[Status, list[str]] = {status: [] for status in Status}
    try:
        profile = Profile(request.name, {}).overridden(request.entries)
        for finding in quick_checks(Subject.of(read_serving(profile, request.flags))):
            found[finding.status].append(f"{finding.check}: {finding.text} (fix: {finding.fix})")
    except (Ds4Error, OSError) as error:
        found[Status.FAIL].append(" ".join(str(error).split()))
    print(json.dumps({"failures": found[Status.FAIL], "warnings": found[Status.WARN]}))


if __name__ == "__main__":
    main()
