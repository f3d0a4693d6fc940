"""The `soak` and `bench` commands. They use argparse, to run where only torch is installed."""

import json
import os
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.units import format_bytes, parse_bytes
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.transport.abi import MAX_WORLD
from vllm_ds4_overlay.transport.routes import PLACEMENTS
from vllm_ds4_overlay.transport.settings import AllReduceSettings
from vllm_ds4_overlay.transport.tools import LAUNCH_MODES
from vllm_ds4_overlay.transport.tools.report import Run, as_text, bench_plot

_FORMAT_VERSION = 1
_SIZES = "8KB,16KB,32KB,64KB,128KB,256KB,1MB"
_PLOT_TYPES = (".png", ".svg", ".pdf")


def main(argv: list[str], prog: str) -> int:
    """Runs the command and returns its exit status: 0 fine, 1 failed, 2 bad input."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as `timeout` sends it
    try:
        arguments = _parser(prog).parse_args(argv)
        return arguments.run(arguments)
    except SystemExit:  # After --help; errors do not come this way.
        return 0
    except Ds4Error as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)


def _soak(arguments: Namespace) -> int:
    settings = _settings(arguments, on_cpu=("push", "host"))
    from vllm_ds4_overlay.transport.tools.soak import soak

    with _reporting(arguments, "rounds", "seed") as (options, runs):
        for world in _worlds(arguments):
            _keep(arguments, runs, world, soak(world, arguments.on, settings, **options))
    return 0 if all(run["passed"] for run in runs) else 1


def _bench(arguments: Namespace) -> int:
    settings = _settings(arguments, on_cpu=("host",))
    largest = settings.max_bytes_on("cpu" if LAUNCH_MODES[arguments.on].gpus == "none" else "cuda")
    if max(arguments.sizes) > largest:
        cure = f"raise {Variable.ALLREDUCE_MAX_SIZE}"
        raise BadInputError(f"--sizes goes above {format_bytes(largest)}: {cure}")
    from vllm_ds4_overlay.transport.tools.bench import bench

    with _reporting(arguments, "sizes", "calls", "samples", "rivals") as (options, runs):
        for world in _worlds(arguments):
            keep = partial(_keep, arguments, runs, world)
            bench(world, arguments.on, settings, keep=keep, **options)
    if arguments.plot:
        bench_plot(runs, arguments.plot)
    return 0


def _settings(arguments: Namespace, on_cpu: tuple[str, ...]) -> AllReduceSettings:
    settings = AllReduceSettings.from_env()
    if arguments.placements:
        return replace(settings, placements=arguments.placements)
    if LAUNCH_MODES[arguments.on].gpus == "none" and settings.placements == PLACEMENTS:
        return replace(settings, placements=on_cpu)  # type: ignore[arg-type]
    return settings


def _worlds(arguments: Namespace) -> list[int]:
    import torch

    from vllm_ds4_overlay.transport.tools.launcher import require_gpus

    mode = LAUNCH_MODES[arguments.on]
    every_gpu = max(2, min(MAX_WORLD, torch.cuda.device_count()))
    worlds = arguments.ranks or [every_gpu if mode.gpus == "each" else 3]
    require_gpus(mode, max(worlds))
    return list(worlds)


def _keep(arguments: Namespace, runs: list[Run], world: int, result: Run) -> None:
    runs.append({"ranks": world, "arrangement": LAUNCH_MODES[arguments.on].summary, **result})
    if not arguments.json:
        print(as_text(runs[-1]), end="\n\n", flush=True)


@contextmanager
def _reporting(arguments: Namespace, *names: str) -> Iterator[tuple[dict[str, Any], list[Run]]]:
    """Yields the named options and a list for the runs, which `--json` prints however they end."""
    options = {name: getattr(arguments, name) for name in (*names, "timeout")}
    runs: list[Run] = []
    document = {"format": _FORMAT_VERSION, "command": arguments.command, "on": arguments.on}
    document |= {"options": options, "runs": runs}
    try:
        yield options, runs
    except BaseException as error:
        document["error"] = str(error) or "interrupted"
        raise
    finally:
        if arguments.json and runs:
            print(json.dumps(document, indent=2), flush=True)


class _ArgumentParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"{message} (see {self.prog} --help)")


def _parser(prog: str) -> ArgumentParser:
    parser = _ArgumentParser(
        prog=prog, description="Check and time the all-reduce on this machine."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    modes = "; ".join(f"{name}: {mode.summary}" for name, mode in LAUNCH_MODES.items())

    def command(name: str, run: Callable[[Namespace], int], summary: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        add = sub.add_argument
        add("--on", choices=LAUNCH_MODES, default="gpus", help=f"{modes} (default: gpus)")
        worlds = "world sizes (default: all GPUs with --on gpus, else 3)"
        add("--ranks", type=_list_of(_whole_number(2, MAX_WORLD)), metavar="N[,N...]", help=worlds)
        add("--placements", type=_list_of(_placement), help=f"some of {','.join(PLACEMENTS)}")
        limit = "give up on a world size after this long (default: 1800)"
        add("--timeout", type=_whole_number(1), default=1800, metavar="SECONDS", help=limit)
        add("--json", action="store_true", help="print one JSON document")
        return add

    add = command("soak", _soak, "Make thousands of calls and check every bit.")
    add("--rounds", type=_whole_number(1), default=16, help="of 496 launches each (default: 16)")
    add("--seed", type=_whole_number(0), default=0, help="for sizes, order and data (default: 0)")

    add = command("bench", _bench, "Time every route beside NCCL or gloo.")
    add("--sizes", type=_list_of(_size), default=_SIZES, help=f"default: {_SIZES}")
    add("--calls", type=_whole_number(1, 500), default=50, help="per sample (default: 50)")
    add("--samples", type=_whole_number(1), default=5, help="their median is shown (default: 5)")
    others = "FlashInfer, and NCCL on one GPU"
    add("--no-rivals", dest="rivals", action="store_false", help=f"leave out {others}")
    add("--plot", type=_plot_path, metavar="FILE", help=f"a {', '.join(_PLOT_TYPES)} file")
    return parser


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(dict.fromkeys(parse(word.strip()) for word in text.split(",")))


def _whole_number(least: int, most: int = 10**6) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


def _placement(text: str) -> str:
    if text not in PLACEMENTS:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(PLACEMENTS)}")
    return text


def _size(text: str) -> int:
    try:
        size = parse_bytes(text)
    except BadInputError as error:
        raise ArgumentTypeError(str(error)) from None
    if size == 0 or size % 2:
        raise ArgumentTypeError(f"{text!r} is not one or more whole bf16 elements")
    return size


def _plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in _PLOT_TYPES:
        raise ArgumentTypeError(f"{text!r} must end in {' or '.join(_PLOT_TYPES)}")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ArgumentTypeError(f"cannot write {text!r}")
    if find_spec("matplotlib") is None:
        raise ArgumentTypeError("it needs matplotlib: pip install matplotlib")
    return path
