"""Lists the commands, and turns errors into one message and an exit status."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.secrets import redact, secrets_in
from vllm_ds4_overlay.base.variables import Variable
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
    services,
    supervise,
    tiny,
    verify,
)


def _allreduce(context: typer.Context) -> None:
    """Soak-test or benchmark the all-reduce."""
    from vllm_ds4_overlay.transport.tools import command

    # The transport parses these itself, since it also runs where typer is not installed.
    raise typer.Exit(command.main(context.args, prog="vllm-ds4 allreduce"))


_VLLM_FLAGS = {"cls": serve.WithVllmFlags}
_FROM_ENV = {"context_settings": {"auto_envvar_prefix": str(Variable.SUPERVISE)}}
_UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True}
_SYSTEMD = "Print a systemd unit that runs `supervise` with these arguments."
_GROUPS = {
    "bench": "Measure a live server.",
    "client": "Configure a client.",
    "patches": "List, check, apply or revert optional fixes to vLLM's own files.",
}
# Each command's function and typer's settings for it, in the order of --help.
_COMMANDS: dict[str, tuple[Callable[..., None], dict[str, Any]]] = {
    "demo": (demo.demo, {}),
    "plan": (plan.plan, {}),
    "rehearse": (rehearse.rehearse, _VLLM_FLAGS),
    "verify": (verify.verify, {}),
    "doctor": (doctor.doctor, _VLLM_FLAGS),
    "serve": (serve.serve, _VLLM_FLAGS),
    "profiles": (serve.profiles, {}),
    "supervise": (supervise.supervise_or_print, _FROM_ENV),
    "systemd": (supervise.supervise_or_print, _FROM_ENV | {"help": _SYSTEMD}),
    "status": (services.status, {}),
    "logs": (services.logs, {}),
    "restart": (services.restart, {}),
    "stop": (services.stop, {}),
    "check": (check.check, {}),
    "tiny": (tiny.tiny, {}),
    "allreduce": (_allreduce, {"add_help_option": False, "context_settings": _UNPARSED}),
    "bench decode": (bench.decode, {}),
    "bench prefill": (bench.prefill, {}),
    "bench tg": (bench.tg, {}),
    "bench coding": (bench.coding, {}),
    "bench compare": (bench.compare, {}),
    "bench report": (bench.report, {}),
    "client opencode": (client.opencode, _VLLM_FLAGS),
    "patches list": (patches.list_, {}),
    "patches check": (patches.check, {}),
    "patches apply": (patches.apply, {}),
    "patches revert": (patches.revert, {}),
}

app = typer.Typer(
    help="Serve DeepSeek V4 on three, five, six or seven GPUs with an official vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_parents = {"": app}
for group, about in _GROUPS.items():
    _parents[group] = typer.Typer(help=about, no_args_is_help=True)
    app.add_typer(_parents[group], name=group)
for words, (function, settings) in _COMMANDS.items():
    group, _, name = words.rpartition(" ")
    _parents[group].command(name, **settings)(function)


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
    if secrets := secrets_in(sys.argv[1:]):  # every user of the host can read a command line
        from setproctitle import setproctitle

        title = " ".join(redact(word, secrets) for word in sys.orig_argv)
        setproctitle(title.encode(errors="replace").decode())
    try:
        app()
    except (Ds4Error, OSError) as error:
        print(f"vllm-ds4: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
