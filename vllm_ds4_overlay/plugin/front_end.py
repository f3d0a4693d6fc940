"""Gives our models their parsers in every chat front end, and a server its key on every route.

Only vLLM's model config tells which model a command line names, so the command line is carried
to the point where that config is made.
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.plugin import config, dependencies
from vllm_ds4_overlay.plugin.adapters import ADAPTERS
from vllm_ds4_overlay.plugin.hooks import Hook, require
from vllm_ds4_overlay.policy.key_guard import KEY_GUARD, refuse_key_with

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

# Switched off, each of these has the value that it has when it is not given.
_REASONING, _AUTO_TOOLS = _SWITCHES = ("reasoning_parser", "enable_auto_tool_choice")
_GIVEN, _COMMAND_LINE = "_ds4_given", "_ds4_command_line"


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
        setattr(parsed, _GIVEN, given)
    vars(parsed).update({n: parser.get_default(n) for n in _SWITCHES if n not in given})
    return parsed, rest


def _keep_false(original: Callable[..., list[str]], parser: object, file_path: str) -> list[str]:
    import yaml  # type: ignore[import-untyped]

    words, settings = original(parser, file_path), yaml.safe_load(Path(file_path).read_bytes())
    off = [key for key, value in (settings or {}).items() if value is False]
    declined = _AUTO_TOOLS in (key.replace("-", "_") for key in off)
    return [*words, "--no-enable-auto-tool-choice"] if declined else words


def _carry_command_line(original: Callable[..., object], cls: type, args: Namespace) -> object:
    engine_args = original(cls, args)
    if hasattr(args, "tool_call_parser"):  # a front end's: serve, launch render or run-batch
        setattr(engine_args, _COMMAND_LINE, args)
    return engine_args


def _configure(original: Callable[..., ModelConfig], engine_args: EngineArgs) -> ModelConfig:
    model_config = original(engine_args)
    args = vars(engine_args).pop(_COMMAND_LINE, None)
    if not (architecture := config.architecture_of(model_config)):
        return model_config
    require(dependencies.FRONT_END)
    register_parsers()
    if args is None:
        return model_config
    frontend = None
    if hasattr(args, "middleware"):  # run-batch has no routes, and only vLLM's Python front end
        frontend = _other_frontend(args)
        _guard_routes(args, frontend)
    chats = model_config.runner_type == "generate" and not model_config.skip_tokenizer_init
    if chats and not frontend:
        _default_parsers(args, engine_args, architecture.PARSER)
    return model_config


def _other_frontend(args: Namespace) -> str | None:
    """The option that starts a server which is not vLLM's Python one, and takes no middleware."""
    from vllm import envs

    if getattr(args, "headless", False):
        return None
    if getattr(args, "grpc", False) or getattr(args, "grpc_port", None) is not None:
        return "--grpc" if args.grpc else "--grpc-port"
    return "VLLM_USE_RUST_FRONTEND=1" if envs.VLLM_USE_RUST_FRONTEND else None


def api_keys(args: Namespace) -> list[str]:
    from vllm import envs

    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


def _guard_routes(args: Namespace, frontend: str | None) -> None:
    if not api_keys(args):
        return
    if frontend:
        refuse_key_with(frontend)
    if KEY_GUARD not in args.middleware:
        # The first stands next to vLLM's own check, so a user's middleware still runs before both.
        args.middleware = [KEY_GUARD, *args.middleware]


def _default_parsers(args: Namespace, engine_args: EngineArgs, parser: str) -> None:
    given, added = getattr(args, _GIVEN, ()), []
    chosen = engine_args.reasoning_parser or engine_args.structured_outputs_config.reasoning_parser
    if not chosen and _REASONING not in given:
        args.reasoning_parser = engine_args.reasoning_parser = parser
        added.append(f"--reasoning-parser {parser}")
    decided = args.enable_auto_tool_choice or _AUTO_TOOLS in given
    if not decided and args.tool_call_parser in (None, parser):
        args.tool_call_parser, args.enable_auto_tool_choice = parser, True
        added.append(f"--tool-call-parser {parser} --enable-auto-tool-choice")
    if added:
        logger.info("DS4 defaults: %s", " ".join(added))


def register_parsers() -> None:
    """An engine needs the reasoning parser too, for structured output, and makes no config."""
    from vllm.reasoning import ReasoningParserManager

    managers = {"ReasoningParser": ReasoningParserManager}
    if "vllm.tool_parsers" in sys.modules:  # only a front end uses it, and it is slow to import
        from vllm.tool_parsers import ToolParserManager

        managers["ToolParser"] = ToolParserManager
    for (ours, manager), adapter in product(managers.items(), ADAPTERS):
        architecture = adapter.ARCHITECTURE
        module, _ = manager.lazy_parsers.get(architecture.PARSER, ("", ""))
        if module.startswith("vllm."):  # a user's own parser of that name stays
            manager.register_lazy_module(architecture.PARSER, adapter.PARSER_MODULE, ours)


_UNTIL = "vLLM lets a model supply defaults and middleware for its server"
HOOKS = (
    Hook(
        "vllm.utils.argparse_utils:FlexibleArgumentParser.parse_known_args",
        ("args", "namespace"),
        wrapper=_note_given,
        reason="a parser that the user switched off looks like one that was not given",
        until=_UNTIL,
    ),
    Hook(
        "vllm.utils.argparse_utils:FlexibleArgumentParser.load_config_file",
        ("file_path",),
        wrapper=_keep_false,
        reason="it drops `enable-auto-tool-choice: false`, which then looks as if not given",
        until=_UNTIL,
    ),
    Hook(
        "vllm.engine.arg_utils:EngineArgs.from_cli_args",
        ("args",),
        wrapper=_carry_command_line,
        reason="the server's own options go no further than this",
        until=_UNTIL,
    ),
    Hook(
        "vllm.engine.arg_utils:EngineArgs.create_model_config",
        wrapper=_configure,
        reason="V4 gets no tool or reasoning parser, and a key guards only some routes",
        until=_UNTIL,
    ),
)
