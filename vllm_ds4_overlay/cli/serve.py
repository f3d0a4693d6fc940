"""`vllm-ds4 serve` and `vllm-ds4 profiles`."""

import json
import os
import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from textwrap import fill
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from vllm_ds4_overlay.base.columns import columns
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.cli.plan import JsonOption

VLLM_FLAGS = "vllm_flags"
ProfileArgument = Annotated[
    str | None, typer.Argument(metavar="PROFILE", help="A bundled profile's name, or a file.")
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]... [-- FLAG...]", help="Keys to change, and vLLM's flags."),
]
SkipChecksOption = Annotated[
    bool, typer.Option("--skip-checks", help="Do not run the doctor's quick checks first.")
]
FromEnvOption = Annotated[
    bool, typer.Option("--from-env", help="Also take keys from the environment.")
]


def names_profile(words: Sequence[str], from_env: bool) -> bool:
    """Whether the first word is a profile. With --from-env there need be none."""
    if not (words and from_env):
        return bool(words)
    is_setting = "=" in words[0] or words[0].startswith("-")
    return not is_setting or os.path.exists(words[0])  # noqa: PTH110  Path's raises on a long word


class WithVllmFlags(TyperCommand):
    """Keeps what follows `--` apart, in `context.meta[VLLM_FLAGS]`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[VLLM_FLAGS] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


def serve(
    context: typer.Context,
    profile: ProfileArgument = None,
    overrides: OverridesArgument = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print every node's command, and start nothing.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print JSON.")] = False,
    from_env: FromEnvOption = False,
    skip_checks: SkipChecksOption = False,
) -> None:
    """Start vLLM from a profile."""
    from vllm_ds4_overlay.launch import printing
    from vllm_ds4_overlay.launch.command import launch_of, process_environment, read_deployment
    from vllm_ds4_overlay.launch.profile import load_profile
    from vllm_ds4_overlay.launch.program import other_vllm, with_own_vllm

    if as_json and not dry_run:
        raise BadInputError("--json goes with --dry-run")
    if profile and not names_profile([profile], from_env):
        overrides = [profile, *(overrides or ())]
        profile = None
    if profile is None and not from_env:
        raise BadInputError("name a profile; `vllm-ds4 profiles` lists them")
    loaded = load_profile(profile, overrides or (), os.environ if from_env else {})
    deployment = read_deployment(loaded, context.meta[VLLM_FLAGS])
    launch = launch_of(deployment)
    for warning in launch.warnings:
        _say(f"warning: {warning}")
    if dry_run:
        if not as_json and (other := other_vllm()):
            _say(f"pasted, this would run {other}; `serve` runs {with_own_vllm(['vllm'])[0]}")
        document = printing.as_document(launch)
        text = json.dumps(document, indent=2) if as_json else printing.as_shell(launch)
        typer.echo(text.encode(errors="surrogateescape"))  # a shell gets the file's own bytes
        return

    from vllm_ds4_overlay.launch.doctor.checkup import Host, quick_checks
    from vllm_ds4_overlay.policy.finding import Status

    findings = [] if skip_checks else list(quick_checks(Host.of(launch)))
    for finding in findings:
        if finding.status in (Status.WARN, Status.FAIL):
            print(finding.as_row(), file=sys.stderr)
    if any(finding.status is Status.FAIL for finding in findings):
        raise Ds4Error("nothing was started; fix what failed, or add --skip-checks")
    here = deployment.here.node_rank
    if len(launch.nodes) > 1:
        _say(
            f"starting node {here} of {len(launch.nodes)}, with settings "
            f"{printing.fingerprint(launch)}, which every node must show. Start the others with "
            "NODE_RANK=n, or all at once with `vllm-ds4 supervise`."
        )
    if here == 0:
        _say(f"the API will be at {launch.url}/v1")
    argv = with_own_vllm(launch.here.argv)
    os.execve(argv[0], argv, process_environment(launch.here))


def _say(text: str) -> None:
    print(f"vllm-ds4: {text}", file=sys.stderr, flush=True)


def profiles(as_json: JsonOption = False) -> None:
    """List the bundled profiles, and the keys that a profile may hold."""
    from vllm_ds4_overlay.launch.keys import PASSED_PREFIXES, describe_keys
    from vllm_ds4_overlay.launch.profile import describe_bundled

    bundled, keys = describe_bundled(), describe_keys()
    if as_json:
        print(json.dumps({"profiles": bundled, "keys": keys}, indent=2))
        return
    for run, alike in groupby(bundled, lambda one: one["run"]):
        print(f"Run with this package: {run}")
        print(columns([["", one["name"], one["about"]] for one in alike], "<<<"), end="\n\n")
    print(f"They are in {Path(bundled[0]['path']).parent}\n")
    rows = [
        [
            key["key"] + " *" * key["per_node"],
            "" if key["default"] is None else str(key["default"]),
            key["about"] + (f" (also {', '.join(key['aliases'])})" if key["aliases"] else ""),
        ]
        for key in keys
    ]
    print(columns([["KEY", "DEFAULT", ""], *rows], "<<<"))
    print(
        "\n* NODE1_<KEY> gives node 1 its own value, as it does for a variable that is passed on."
    )
    print(fill(f"Passed on to vLLM: variables that start with {', '.join(PASSED_PREFIXES)}", 100))
