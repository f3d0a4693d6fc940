"""Lists the commands, and turns errors into one message and an exit status."""

import sys
from typing import Annotated

import typer

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.cli import (
    bench,
    check,
    client,
    demo,
    doctor,
    patches,
    plan,
    rehearse,
    serve,
    supervise,
    tiny,
    verify,
)

app = typer.Typer(
    help="Serve DeepSeek V4 on three, five, six or seven GPUs with an official vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_BEFORE_SERVING = (demo, plan, rehearse, verify, doctor)
for module in (*_BEFORE_SERVING, serve, supervise, check, bench, client, patches, tiny):
    module.register(app)


@app.command(
    "allreduce",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def _allreduce(context: typer.Context) -> None:
    """Soak-test or benchmark the all-reduce."""
    from vllm_ds4_overlay.cli import allreduce

    # The transport parses these itself, since it also runs where typer is not installed.
    raise typer.Exit(allreduce.run(context.args))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("vllm-ds4-overlay"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except (Ds4Error, OSError) as error:
        print(f"vllm-ds4: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
