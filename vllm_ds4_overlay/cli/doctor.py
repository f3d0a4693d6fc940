"""`vllm-ds4 doctor`."""

import json
import signal
import sys
from dataclasses import asdict
from itertools import chain
from typing import Annotated

import typer

from vllm_ds4_overlay.cli.plan import JsonOption
from vllm_ds4_overlay.cli.serve import VLLM_FLAGS, OverridesArgument, ProfileArgument


def doctor(
    context: typer.Context,
    profile: ProfileArgument = None,
    overrides: OverridesArgument = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only the checks that `serve` runs first.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(min=1, max=3600, help="Seconds allowed to each child process.")
    ] = 120,
    as_json: JsonOption = False,
) -> None:
    """Check this host, and say how to fix what is wrong. Changes nothing."""
    from vllm_ds4_overlay.launch.command import launch_of, read_deployment
    from vllm_ds4_overlay.launch.doctor.checkup import Host, quick_checks, slow_checks
    from vllm_ds4_overlay.launch.profile import load_profile
    from vllm_ds4_overlay.policy.finding import Finding, Status

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that children are ended
    launch, findings = None, []
    if profile is not None:
        loaded = load_profile(profile, overrides or ())
        launch = launch_of(read_deployment(loaded, context.meta[VLLM_FLAGS]))
    fix = "change the profile, unless this is meant"
    warnings = launch.warnings if launch else ()
    warned = (Finding("profile", Status.WARN, warning, fix) for warning in warnings)
    host = Host.of(launch)
    slow = () if quick else slow_checks(host, timeout)
    for finding in chain(warned, quick_checks(host), slow):
        findings.append(finding)
        print(finding.as_row(), file=sys.stderr if as_json else sys.stdout, flush=True)
    failed = any(finding.status is Status.FAIL for finding in findings)
    if as_json:
        print(json.dumps({"ok": not failed, "findings": list(map(asdict, findings))}, indent=2))
    if failed:
        raise typer.Exit(1)
