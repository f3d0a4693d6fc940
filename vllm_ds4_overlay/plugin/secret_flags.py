"""Gives vLLM's parser the secrets that a launch kept out of its command, and hides them in logs."""

import logging
import os
import sys
from collections.abc import Callable

from vllm_ds4_overlay.base.secret_flags import restore, withheld
from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.plugin.hooks import Hook


def _parse(
    original: Callable[..., object],
    parser: object,
    args: list[str] | None = None,
    namespace: object = None,
) -> object:
    return original(parser, restore(sys.argv[1:] if args is None else args, os.environ), namespace)


def _format(original: Callable[..., str], formatter: logging.Formatter, record: object) -> str:
    text, secrets = original(formatter, record), withheld(os.environ)
    return redact(text, secrets) if secrets else text


HOOKS = (
    Hook(
        "vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args",
        ("args", "namespace"),
        wrapper=_parse,
        reason="a password in a flag's URL or JSON would be in the process list",
        until="vLLM can read any flag from a variable",
    ),
    Hook(
        "vllm.logging_utils.formatter:NewLineFormatter.format",
        ("record",),
        wrapper=_format,
        reason="vLLM logs its arguments and its config, and hides only keys and tokens",
        until="vLLM hides passwords in URLs and in JSON",
    ),
)
