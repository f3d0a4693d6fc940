"""`vllm-ds4 check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from vllm_ds4_overlay.cli.bench import server, taking
from vllm_ds4_overlay.cli.plan import JsonOption
from vllm_ds4_overlay.client import arguments

if TYPE_CHECKING:
    from vllm_ds4_overlay.client.endpoint import Endpoint


@taking(server)
def check(
    endpoint: "Endpoint",
    only: Annotated[list[str] | None, Option(help="Run these checks, like tools,draft.")] = None,
    skip: Annotated[list[str] | None, Option(help="Leave these out.")] = None,
    context: Annotated[str | None, Option(help="Tokens in long prompts. Default: 32k.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Per answer. Default: 2048.")] = None,
    record: Annotated[Path | None, Option(help="Save log-probabilities to a new file.")] = None,
    against: Annotated[Path | None, Option(help="Compare with a recording.")] = None,
    tolerance: Annotated[
        float | None, Option(min=1e-9, help="For --against. Default: from the recording's noise.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that a live server is right.

    The checks are answers, tools, auto-tools, reasoning, literal-think, long-reply, sampled,
    batch, long-batch, needles, sessions and draft. With --record or --against, only those that
    --only names are run as well.
    """
    import uvloop

    from vllm_ds4_overlay.client.check.suite import choose, run_checks
    from vllm_ds4_overlay.client.display import Grid, Progress

    tokens = None if context is None else arguments.count(context, "--context", 1)
    chosen = choose(
        arguments.names(only), arguments.names(skip), record, against, tolerance, tokens
    )
    with Progress.shown() as progress:
        outcome = uvloop.run(run_checks(endpoint, chosen, tokens, max_tokens, progress))
    if as_json:
        print(outcome.model_dump_json(indent=1))
    else:
        rows = [(found.name, found.status.upper(), found.detail) for found in outcome.checks]
        Grid(("check", "result", "detail"), rows).print()
    raise typer.Exit(int(not outcome.passed))
