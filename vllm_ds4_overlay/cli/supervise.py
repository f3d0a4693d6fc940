"""`supervise`, `systemd` and `status`."""

import getpass
import itertools
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vllm_ds4_overlay.cli.plan import JsonOption
from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.supervisor.policy import Policy

if TYPE_CHECKING:
    from vllm_ds4_overlay.supervisor.service import Service

_USAGE = "PROFILE [KEY=VALUE]... [-- VLLM_FLAG...] | --url URL -- COMMAND..."


def _seconds(text: str) -> Any:
    return typer.Option(metavar="SECONDS", help=text)


def _warn(text: str) -> None:
    print(f"vllm-ds4: warning: {text}", file=sys.stderr)


def _supervise_or_print(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="WHAT", help=_USAGE)] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="Where COMMAND serves. Without a path, /health is probed."
        ),
    ] = None,
    stall_timeout: Annotated[
        float, _seconds("For a frozen rank, a step that stands still, failing probes, a lost node.")
    ] = Policy.stall_timeout,
    start_timeout: Annotated[
        float, _seconds("For a start-up with no sign of life. One that progresses has no limit.")
    ] = Policy.start_timeout,
    busy_timeout: Annotated[
        float, _seconds("For one step, or a start-up, that looks busy and gets nowhere.")
    ] = Policy.busy_timeout,
    stop_timeout: Annotated[
        float, _seconds("Between SIGTERM and SIGKILL on each node.")
    ] = Policy.stop_timeout,
    peer_timeout: Annotated[
        float | None, _seconds("For peers and fabric addresses.  [default: no limit]")
    ] = Policy.peer_timeout,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", help="Give up after this many restarts in a row.")
    ] = Policy.max_restarts,
    backoff: Annotated[
        float, _seconds("Before the second restart in a row; it doubles after that.")
    ] = Policy.backoff,
    ssh: Annotated[
        str, typer.Option(metavar="COMMAND", help="How to reach workers, such as 'ssh -i KEY'.")
    ] = "ssh",
    remote_python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The workers' Python.  [default: the same path as here]"),
    ] = None,
) -> None:
    """Both commands take the same arguments: the unit runs `supervise` with them."""
    policy = Policy(
        stall_timeout,
        start_timeout,
        busy_timeout,
        stop_timeout,
        peer_timeout,
        max_restarts,
        backoff,
    )
    service = _service(words or [], url, policy, ssh, remote_python)
    if context.info_name == "systemd":
        _print_unit(context, service, policy)
        return
    from vllm_ds4_overlay.supervisor.run import supervise

    supervise(service, policy)


def _service(
    words: list[str], url: str | None, policy: Policy, ssh: str, remote_python: str | None
) -> "Service":
    from vllm_ds4_overlay.supervisor.service import of_command, of_launch

    if not words:
        raise BadInputError(f"say what to supervise: {_USAGE}")
    if url is not None:
        return of_command(url, words, policy)
    from vllm_ds4_overlay.launch.command import build_launch
    from vllm_ds4_overlay.launch.profile import load_profile

    overrides = list(itertools.takewhile(lambda word: not word.startswith("-"), words[1:]))
    launch = build_launch(load_profile(words[0], overrides), words[1 + len(overrides) :])
    for warning in launch.warnings:
        _warn(warning)
    return of_launch(launch, policy, ssh, remote_python)


def _print_unit(context: typer.Context, service: "Service", policy: Policy) -> None:
    from vllm_ds4_overlay.supervisor.service import secrets_in
    from vllm_ds4_overlay.supervisor.systemd import left_behind, unit

    words = context.params["words"]
    secrets = {secret for place in service.places for secret in place.secrets} - {""}
    given = secrets_in([context.params["url"] or "", *words])
    if given or any(secrets & {word, *word.split("=", 1)} for word in words):
        raise BadInputError("every user can read a unit: put keys and tokens in a profile's file")
    if os.environ.get("VLLM_API_KEY"):
        raise BadInputError(
            "the unit would serve without this shell's VLLM_API_KEY: "
            "unset it, and put API_KEY in a profile's file"
        )
    if names := left_behind(os.environ):
        _warn(f"the unit will not have this shell's {', '.join(names)}; put them in the profile")
    options = [
        f"{option.opts[0]}={value}"
        for option in context.command.params
        if option.name != "words" and (value := context.params[str(option.name)]) != option.default
    ]
    argv = [str(Path(sys.argv[0]).absolute()), "supervise", *options, "--", *words]
    print(unit(service.name, argv, getpass.getuser(), policy, os.environ), end="")


def _status(
    service: Annotated[
        str | None, typer.Argument(help="A profile, a port or a URL.  [default: every service]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show supervised services. The exit status is 0 if they are ready, and 1 if not."""
    from vllm_ds4_overlay.supervisor.places import state_folder
    from vllm_ds4_overlay.supervisor.status import FORMAT, read_statuses, render

    found = read_statuses(service)
    # A service that ended long ago must not fail the check of the one that replaced it.
    running = [document for document in found if document["running"]]
    healthy = bool(running) and all(document["healthy"] for document in running)
    if as_json:
        print(json.dumps({"format": FORMAT, "healthy": healthy, "services": found}, indent=2))
    elif found:
        print("\n\n".join(map(render, found)))
    else:
        print(f"no record of {service or 'any supervised service'} in {state_folder()}")
    raise typer.Exit(0 if healthy else 1)


def register(app: typer.Typer) -> None:
    for name, text in (
        ("supervise", "Serve, and restart every rank when the service is dead."),
        ("systemd", "Print a systemd unit that runs `supervise` with these arguments."),
    ):
        app.command(name, help=text)(_supervise_or_print)
    app.command("status")(_status)
