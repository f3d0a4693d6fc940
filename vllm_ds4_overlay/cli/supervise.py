"""`supervise`, and `systemd`, which prints a unit that runs it with the same arguments."""

import getpass
import itertools
import os
import stat
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.secrets import redact, secrets_in
from vllm_ds4_overlay.base.values import did_you_mean, guess
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.cli.serve import FromEnvOption, SkipChecksOption, names_profile
from vllm_ds4_overlay.supervisor.policy import Policy

if TYPE_CHECKING:
    from vllm_ds4_overlay.launch.profile import Profile
    from vllm_ds4_overlay.supervisor.service import Service, Workers

_USAGE = "PROFILE [KEY=VALUE]... [-- VLLM_FLAG...] | --url URL -- COMMAND..."


def _seconds(text: str) -> Any:
    return typer.Option(metavar="SECONDS", help=text)


def supervise_or_print(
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
        float, _seconds("Before SIGKILL on each node, once requests have ended.")
    ] = Policy.stop_timeout,
    peer_timeout: Annotated[
        float | None, _seconds("For peers and fabric addresses.  [default: no limit]")
    ] = Policy.peer_timeout,
    max_restarts: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Give up after so many restarts in a row.  [default: never]"
        ),
    ] = Policy.max_restarts,
    backoff: Annotated[
        float, _seconds("Before the second restart in a row; it doubles after that.")
    ] = Policy.backoff,
    ssh: Annotated[
        str, typer.Option(metavar="COMMAND", help="How to reach workers, such as 'ssh -i KEY'.")
    ] = "ssh",
    remote_python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The workers' Python.  [default: the same as here]"),
    ] = None,
    remote_container: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run each worker in this container, by `docker exec`."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=1, max=65535, help="Serve Prometheus metrics there."),
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address that the metrics bind.")
    ] = "127.0.0.1",
    from_env: FromEnvOption = False,
    skip_checks: SkipChecksOption = False,
) -> None:
    """Serve, and restart every rank when the service is dead."""
    from vllm_ds4_overlay.supervisor import stderr
    from vllm_ds4_overlay.supervisor.service import Workers

    policy = Policy(**{name: v for name, v in context.params.items() if hasattr(Policy, name)})
    try:
        _refuse_unknown_options(context)
        if from_env and (url or context.info_name == "systemd"):
            raise BadInputError("--from-env goes with neither --url nor a unit; write a profile")
        if not (words := words or []) and not from_env:
            raise BadInputError(f"say what to supervise: {_USAGE}")
        workers = Workers(ssh, remote_python, remote_container)

        def read(words: list[str]) -> tuple["Profile | None", "Service"]:
            profile: Profile | None = None
            if url is None:
                profile, service = _of_profile(words, from_env, policy, workers, skip_checks)
            else:
                service = _of_command(url, words, policy, skip_checks)
            if metrics_port:
                service = service.with_metrics(metrics_host, metrics_port)
            return profile, service

        profile, service = read(words)
        if context.info_name == "systemd":
            _print_unit(context, profile, service, policy)
        else:
            from vllm_ds4_overlay.supervisor.run import supervise

            file = service.profile
            supervise(
                service, policy, lambda: read([file.path, *words[1:]])[1] if file else service
            )
    except (Ds4Error, OSError) as error:
        # Printed in the usual way, it would wait for ever on a stderr that nobody reads.
        stderr.write(f"vllm-ds4: {error}")
        raise typer.Exit(getattr(error, "exit_status", 1)) from None
    finally:
        stderr.drain()


def _refuse_unknown_options(context: typer.Context) -> None:
    """A misspelt option in the environment would otherwise do nothing."""
    prefix = f"{Variable.SUPERVISE}_"
    options = {str(option.name).upper() for option in context.command.params} - {"WORDS"}
    for name in os.environ:
        if name.startswith(prefix) and (option := name.removeprefix(prefix)) not in options:
            meant = guess(option, options, 0.8)
            raise BadInputError(
                f"{name} is not an option of `supervise`{did_you_mean(meant and prefix + meant)}"
            )


def _of_command(url: str, words: list[str], policy: Policy, skip_checks: bool) -> "Service":
    from vllm_ds4_overlay.supervisor.service import of_command

    if skip_checks or Path(words[0]).name != "vllm":
        return of_command(url, words, policy)
    from vllm_ds4_overlay.cli.node_checks import checks_of_command

    return of_command(url, words, policy, checks_of_command(words))


def _of_profile(
    words: list[str], from_env: bool, policy: Policy, workers: "Workers", skip_checks: bool
) -> tuple["Profile", "Service"]:
    from vllm_ds4_overlay.cli.node_checks import checks_of_node
    from vllm_ds4_overlay.launch.command import launch_of, read_deployment
    from vllm_ds4_overlay.launch.profile import find_profile, load_profile
    from vllm_ds4_overlay.supervisor.service import ProfileFile, of_launch
    from vllm_ds4_overlay.supervisor.stderr import warn

    name, rest = (words[0], words[1:]) if names_profile(words, from_env) else (None, words)
    overrides = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    path = find_profile(name) if name is not None else None
    # A pipe, or this process's input, can be read only once.
    can_reread = path and path.parent != Path("/dev") and stat.S_ISREG(path.stat().st_mode)
    file = ProfileFile.read(path) if path and can_reread else None
    profile = load_profile(name, overrides, os.environ if from_env else {})
    flags = rest[len(overrides) :]
    deployment = read_deployment(profile, flags)
    if deployment.here.node_rank:
        raise BadInputError("`supervise` runs on the head and starts every node: remove NODE_RANK")
    launch = launch_of(deployment)
    checks = (
        [] if skip_checks else [checks_of_node(deployment, n) for n in range(len(launch.nodes))]
    )
    service = replace(of_launch(launch, policy, workers, checks), profile=file)
    for warning in launch.warnings:
        warn(warning)
    return deployment.profile, service


def _print_unit(
    context: typer.Context, profile: "Profile | None", service: "Service", policy: Policy
) -> None:
    from vllm_ds4_overlay.supervisor.systemd import read_by_command, unit, unit_environment

    words = context.params["words"]
    options = [
        option.opts[0] if value is True else f"{option.opts[0]}={value}"
        for option in context.command.params
        if option.name != "words" and (value := context.params[str(option.name)]) != option.default
    ]
    given, known = [*options, *words], service.nodes[0].secrets
    if secrets_in(given) or any(redact(word, known) != word for word in given):
        raise BadInputError("every user can read a unit: put keys and tokens in a profile's file")
    if profile is None:
        env = unit_environment(os.environ, read_by_command(words, os.environ), (), known)
    elif service.profile and not service.profile.path.startswith("/dev/"):
        replaced = {*profile.passed(0), *(["VLLM_API_KEY"] if profile.entry("api_key") else [])}
        env = unit_environment(os.environ, profile.referenced, replaced, known)
    else:
        raise BadInputError(f"the unit could not read {words[0]} again: save the profile as a file")
    argv = [str(Path(sys.argv[0]).absolute()), "supervise", *options, "--", *words]
    print(unit(service.name, argv, getpass.getuser(), policy, env), end="")
