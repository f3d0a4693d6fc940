"""`status`, `stop`, `restart` and `logs`."""

import json
import sys
from typing import Annotated

import typer

from vllm_ds4_overlay.cli.plan import JsonOption
from vllm_ds4_overlay.cli.running import progress_printer

_SERVICE = "A profile's path or name, a port or a URL."
ServiceArgument = Annotated[
    str | None, typer.Argument(help=f"{_SERVICE}  [default: the one that is running]")
]


def status(
    service: Annotated[
        str | None, typer.Argument(help=f"{_SERVICE}  [default: every service]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show supervised services. The exit status is 0 if they are ready, and 1 if not."""
    from vllm_ds4_overlay.supervisor.disk import state_folder
    from vllm_ds4_overlay.supervisor.status import FORMAT, read_statuses, render

    found = read_statuses(service)
    # A service that has ended must not fail the check of the one that replaced it.
    running = [document for document in found if document["running"]]
    healthy = bool(running) and all(document["healthy"] for document in running)
    if as_json:
        print(json.dumps({"format": FORMAT, "healthy": healthy, "services": found}, indent=2))
    elif found:
        print("\n\n".join(map(render, found)))
    elif not service and read_statuses(with_old=True):
        print("no supervised service is running; `vllm-ds4 logs` shows how the last one ended")
    else:
        print(f"no record of {service or 'any supervised service'} in {state_folder()}")
    raise typer.Exit(0 if healthy else 1)


def stop(service: ServiceArgument = None) -> None:
    """Let a supervised service's requests end, stop it, and wait until every rank has gone."""
    from vllm_ds4_overlay.supervisor import control

    if (found := control.choose(service))["running"]:
        control.stop(found, progress_printer())
    print(f"{found['name']} at {found['url']} {'has stopped' if found['running'] else 'had ended'}")


def restart(
    service: ServiceArgument = None,
    wait: Annotated[bool, typer.Option(help="Wait until the API answers again.")] = True,
) -> None:
    """Read a supervised service's profile again and, if it is good, restart every rank."""
    from vllm_ds4_overlay.supervisor import control

    found = control.choose(service)
    control.restart(found, progress_printer(), wait)
    print(f"{found['name']} at {found['url']} is {'ready' if wait else 'restarting'}")


def logs(
    service: ServiceArgument = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many to show.")] = 200,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
) -> None:
    """Show the log of a supervised service and all its nodes."""
    from vllm_ds4_overlay.supervisor import control

    found = control.choose(service)
    for line in control.log_lines(found, lines, follow):
        typer.echo(line.encode(errors="backslashreplace"))
    if found["mismatch"]:
        print(f"vllm-ds4: warning: {found['mismatch']}", file=sys.stderr)
