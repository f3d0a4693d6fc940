"""`vllm-ds4 bench`, and the options that name a server, which `check` shares."""

import functools
import inspect
import os
import signal
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.secrets import secrets_in
from vllm_ds4_overlay.cli.plan import JsonOption
from vllm_ds4_overlay.cli.running import on_stop_signals
from vllm_ds4_overlay.client import arguments

if TYPE_CHECKING:
    from vllm_ds4_overlay.client.bench.run import Protocol
    from vllm_ds4_overlay.client.endpoint import Endpoint

_MOST_STREAMS = 1024
Command = Callable[..., Any]
Repeats = Annotated[int, Option(min=1, max=1000, help="Samples of each cell.")]
Temperature = Annotated[float, Option(min=0, max=2)]


def taking(shared: Command) -> Callable[[Command], Command]:
    """Gives a command `shared`'s options too, and `shared`'s result as its first argument."""

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()
        theirs = inspect.signature(shared).parameters

        @functools.wraps(command)
        def merged(**given: Any) -> Any:
            for name, value in given.items():
                arguments.require_storable(value, f"--{name.replace('_', '-')}")
            return command(shared(**{name: given.pop(name) for name in theirs}), **given)

        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *theirs.values())]
        merged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        merged.__annotations__ = {p.name: p.annotation for p in parameters}
        return merged

    return decorate


def server(
    url: Annotated[str | None, Option(help="The server, such as http://localhost:8000.")] = None,
    profile: Annotated[str | None, Option(help="Its profile: gives the URL and the key.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", help="KEY=VALUE that it was served with. Repeatable.")
    ] = None,
    model: Annotated[str | None, Option(help="Default: the first that it serves.")] = None,
    api_key: Annotated[str | None, Option(help="Default: the profile's, or VLLM_API_KEY.")] = None,
    extra_body: Annotated[str | None, Option(help="JSON to add to every chat request.")] = None,
    wait: Annotated[float, Option(min=0, help="Seconds to wait for it to be ready.")] = 10,
    # A cold prefill of half a million tokens has taken two hours.
    timeout: Annotated[float, Option(min=1, help="Seconds that one request may take.")] = 14400,
) -> "Endpoint":
    from vllm_ds4_overlay.client.endpoint import Endpoint, base_url

    described, secrets = None, secrets_in([extra_body or ""])
    if profile:
        from vllm_ds4_overlay.client.profiles import describe, load_launch

        launch, _ = load_launch(profile, overrides or ())
        url, api_key, described = url or launch.url, api_key or launch.api_key, describe(launch)
        secrets += launch.secrets
    elif overrides:
        raise BadInputError("--set changes a profile's keys, so it needs --profile")
    if not url:
        raise BadInputError("name the server with --url http://localhost:8000, or with --profile")
    key = (api_key or os.environ.get("VLLM_API_KEY", "")).strip()
    if not key.isprintable():
        raise BadInputError("the API key holds a control character")
    fields, secrets = arguments.extra_body(extra_body), [key, *secrets]
    return Endpoint(base_url(url), model or "", key, fields, wait, timeout, described, secrets)


def _interrupt(*_: object) -> None:
    """Acts as Ctrl-C, also in a background job, which ignores that signal."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)


@taking(server)
def _runner(
    endpoint: "Endpoint",
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new file. Default: KIND-TIME.json.")
    ] = None,
    server_log: Annotated[Path | None, Option(help="Watched for late compilation.")] = None,
    settle: Annotated[float, Option(min=0, help="Seconds of rest for a fresh server.")] = 30,
    stall: Annotated[
        float, Option(min=0.1, help="Seconds that a stream may be silent, besides its prefill.")
    ] = 60,
    label: Annotated[list[str] | None, Option(help="NAME=VALUE to record. Repeatable.")] = None,
    as_json: JsonOption = False,
) -> Command:
    from vllm_ds4_overlay.client import records
    from vllm_ds4_overlay.client.bench import tables
    from vllm_ds4_overlay.client.bench.run import measure

    def run(kind: Any, protocol: "Protocol", **settings: Any) -> None:
        path = output or records.unused(f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}")
        labels, bound = arguments.labels(label), functools.partial(protocol, **settings)
        on_stop_signals(_interrupt)
        result, interrupted = measure(
            kind, bound, endpoint, path, settle, stall, server_log, labels
        )
        if as_json:
            print(result.as_json())
        else:
            tables.print_result(result)
        if path.exists():
            print(f"Saved to {path}", file=sys.stderr)
        raise typer.Exit(130 if interrupted else int(not result.valid))

    return run


@taking(_runner)
def decode(
    run: Command,
    contexts: Annotated[str | None, Option(help="Prompt tokens. Default: 0,8k,32k.")] = None,
    concurrency: Annotated[str, Option(help="Numbers of streams.")] = "1,4,16",
    unique_percent: Annotated[
        float, Option(min=0, max=100, help="How much of the context is each stream's own.")
    ] = 25,
    window: Annotated[float, Option(min=0.1, help="Seconds that each sample lasts.")] = 15,
    warmup: Annotated[float, Option(min=0, help="Seconds of each warm-up cell.")] = 5,
    load_timeout: Annotated[float, Option(min=0.1, help="Seconds to reach a cell's load.")] = 300,
    repeats: Repeats = 3,
    max_tokens: Annotated[int | None, Option(min=2, help="Per request. Default: 2048.")] = None,
    temperature: Temperature = 1.0,
    seed: Annotated[int, Option(help="Fixes the random order of the cells.")] = 0,
) -> None:
    """Sustained decode, by context and concurrency."""
    from vllm_ds4_overlay.client.bench.kinds.decode import Matrix, decode

    matrix = Matrix(
        contexts=None if contexts is None else arguments.counts(contexts, "--contexts"),
        concurrency=arguments.counts(concurrency, "--concurrency", 1, _MOST_STREAMS),
        unique_percent=unique_percent,
        window_s=window,
        warmup_s=warmup,
        load_timeout_s=load_timeout,
        repeats=repeats,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
    )
    run("decode", decode, matrix=matrix)


@taking(_runner)
def prefill(
    run: Command,
    contexts: Annotated[str | None, Option(help="Prompt tokens. Default: 8k,64k,128k.")] = None,
    repeats: Repeats = 3,
) -> None:
    """Cold prefill, up to a million tokens."""
    from vllm_ds4_overlay.client.bench.kinds.prefill import prefill

    sizes = None if contexts is None else arguments.counts(contexts, "--contexts", 1)
    run("prefill", prefill, contexts=sizes, repeats=repeats)


@taking(_runner)
def tg(
    run: Command,
    context: Annotated[str, Option(help="Tokens in the cold first prompt, like 100k.")] = "0",
    max_tokens: Annotated[int, Option(min=2, help="Per turn. TG-v1 fixes it.")] = 256,
) -> None:
    """TG-v1: one conversation's decode rate and time to first token."""
    from vllm_ds4_overlay.client.bench.kinds.single import tg

    run("tg", tg, context=arguments.count(context, "--context"), max_tokens=max_tokens)


@taking(_runner)
def coding(
    run: Command,
    repeats: Repeats = 10,
    max_tokens: Annotated[int | None, Option(min=2, help="Per answer. Default: 2000.")] = None,
    temperature: Temperature = 1.0,
) -> None:
    """One coding task, repeated in sequence."""
    from vllm_ds4_overlay.client.bench.kinds.single import coding

    run("coding", coding, repeats=repeats, max_tokens=max_tokens, temperature=temperature)


def compare(a: Path, b: Path, as_json: JsonOption = False) -> None:
    """How B differs from A. Also reads llm-inference-bench's results."""
    from vllm_ds4_overlay.client.bench.compare import compare
    from vllm_ds4_overlay.client.bench.loading import load

    comparison = compare(load(a), load(b))
    if as_json:
        print(comparison.model_dump_json(indent=1))
    else:
        comparison.print()


def report(
    results: Annotated[list[Path], Argument(help="The first of each kind is the baseline.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new file. Default: report.html.")
    ] = None,
) -> None:
    """Write results as one self-contained HTML page with plots."""
    if not find_spec("matplotlib"):
        raise BadInputError("the report's plots need matplotlib: pip install matplotlib")
    from vllm_ds4_overlay.client import records
    from vllm_ds4_overlay.client.bench.report import page

    output = output or records.unused("report", ".html")
    with records.claimed(output):
        records.write(output, page(results))
    print(f"Saved to {output}")
