"""Keeps what vLLM's argument parser would lose: a parser switched off, and a withheld secret."""

import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_ds4_overlay.base.secrets import redact, restore, withheld
from vllm_ds4_overlay.plugin.hooks import Hooks

# Switched off, each of these has the value that it has when it is not given.
REASONING, AUTO_TOOLS = _SWITCHES = ("reasoning_parser", "enable_auto_tool_choice")
GIVEN = "_ds4_given"  # on the parsed arguments, those of the two that the user gave
_PARSER = "vllm.utils.argparse_utils:FlexibleArgumentParser"
HOOKS = Hooks(until="vLLM lets a model supply defaults for its server")
SECRET_HOOKS = Hooks(until="vLLM hides passwords in URLs and in JSON")


@HOOKS.wrap(
    f"{_PARSER}.parse_known_args",
    reason="a parser that the user switched off looks like one that was not given",
)
def _note_given(
    original: Callable[..., tuple[Namespace, list[str]]],
    parser: ArgumentParser,
    args: Sequence[str] | None = None,
    namespace: Namespace | None = None,
) -> tuple[Namespace, list[str]]:
    if namespace is not None or None in map(parser.get_default, _SWITCHES):
        return original(parser, args, namespace)
    # argparse gives its default only to a name that the namespace lacks.
    parsed, rest = original(parser, args, Namespace(**dict.fromkeys(_SWITCHES)))
    if given := [name for name in _SWITCHES if getattr(parsed, name) is not None]:
        setattr(parsed, GIVEN, given)
    vars(parsed).update({n: parser.get_default(n) for n in _SWITCHES if n not in given})
    return parsed, rest


@HOOKS.wrap(
    f"{_PARSER}.load_config_file",
    reason="it drops `enable-auto-tool-choice: false`, which then looks as if not given",
)
def _keep_false(original: Callable[..., list[str]], parser: object, file_path: str) -> list[str]:
    import yaml  # type: ignore[import-untyped]

    words, settings = original(parser, file_path), yaml.safe_load(Path(file_path).read_bytes())
    off = [key for key, value in (settings or {}).items() if value is False]
    declined = AUTO_TOOLS in (key.replace("-", "_") for key in off)
    return [*words, "--no-enable-auto-tool-choice"] if declined else words


@SECRET_HOOKS.wrap(
    f"{_PARSER}.parse_args",
    reason="a password in a flag's URL or JSON would be in the process list",
    until="vLLM can read any flag from a variable",
)
def _parse(
    original: Callable[..., object],
    parser: object,
    args: list[str] | None = None,
    namespace: object = None,
) -> object:
    return original(parser, restore(sys.argv[1:] if args is None else args, os.environ), namespace)


@SECRET_HOOKS.wrap(
    "vllm.logging_utils.formatter:NewLineFormatter.format",
    reason="vLLM logs its arguments and its config, and hides only keys and tokens",
)
def _format(original: Callable[..., str], formatter: logging.Formatter, record: object) -> str:
    text, secrets = original(formatter, record), withheld(os.environ)
    return redact(text, secrets) if secrets else text
