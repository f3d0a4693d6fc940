"""Gives our models their parsers in every chat front end, and a server its key on every route.

Only vLLM's model config tells which model a command line names, so the command line is carried
to the point where that config is made. Under the supervisor, a server that drains also says so.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.plugin.adapters import ADAPTERS
from vllm_ds4_overlay.plugin.command_line import AUTO_TOOLS, GIVEN, REASONING
from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.policy.key_guard import KEY_GUARD, refuse_key_with

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

_COMMAND_LINE = "_ds4_command_line"
HOOKS = Hooks(until="vLLM lets a model supply defaults and middleware for its server")
DRAINING_HOOKS = Hooks(until="vLLM answers 503 while it drains")


@HOOKS.wrap(
    "vllm.engine.arg_utils:EngineArgs.from_cli_args",
    reason="the server's own options go no further than this",
)
def _carry_command_line(original: Callable[..., object], cls: type, args: Namespace) -> object:
    engine_args = original(cls, args)
    if hasattr(args, "tool_call_parser"):  # a front end's: serve, launch render or run-batch
        setattr(engine_args, _COMMAND_LINE, args)
    return engine_args


def take_command_line(engine_args: EngineArgs) -> Namespace | None:
    return vars(engine_args).pop(_COMMAND_LINE, None)


def _has_routes(args: Namespace) -> bool:
    return hasattr(args, "middleware")  # run-batch has none, and only vLLM's Python front end


def _other_frontend(args: Namespace) -> str | None:
    """The option that starts a server which is not vLLM's Python one, and takes no middleware."""
    from vllm import envs

    if getattr(args, "headless", False) or not _has_routes(args):
        return None
    if getattr(args, "grpc", False) or getattr(args, "grpc_port", None) is not None:
        return "--grpc" if args.grpc else "--grpc-port"
    return "VLLM_USE_RUST_FRONTEND=1" if envs.VLLM_USE_RUST_FRONTEND else None


def api_keys(args: Namespace) -> list[str]:
    from vllm import envs

    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


def guard_routes(args: Namespace) -> None:
    if not (_has_routes(args) and api_keys(args)):
        return
    if frontend := _other_frontend(args):
        refuse_key_with(frontend)
    if KEY_GUARD not in args.middleware:
        # The first stands next to vLLM's own check, so a user's middleware still runs before both.
        args.middleware = [KEY_GUARD, *args.middleware]


def default_parsers(
    args: Namespace, engine_args: EngineArgs, model_config: ModelConfig, parser: str
) -> None:
    chats = model_config.runner_type == "generate" and not model_config.skip_tokenizer_init
    if not chats or _other_frontend(args):
        return
    given, added = getattr(args, GIVEN, ()), []
    chosen = engine_args.reasoning_parser or engine_args.structured_outputs_config.reasoning_parser
    if not chosen and REASONING not in given:
        args.reasoning_parser = engine_args.reasoning_parser = parser
        added.append(f"--reasoning-parser {parser}")
    decided = args.enable_auto_tool_choice or AUTO_TOOLS in given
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
        name = adapter.ARCHITECTURE.PARSER
        module, _ = manager.lazy_parsers.get(name, ("", ""))
        if module.startswith("vllm."):  # a user's own parser of that name stays
            manager.register_lazy_module(name, adapter.PARSER_MODULE, ours)


@DRAINING_HOOKS.wrap(
    "vllm.entrypoints.serve.elastic_ep.middleware:ScalingMiddleware.__call__",
    reason="while it drains, vLLM answers a new request with an empty reply or with error 500",
)
def _turn_away(
    original: Callable[..., object], middleware: object, scope: Scope, receive: Receive, send: Send
) -> object:
    is_draining = scope["type"] == "http" and getattr(scope["app"].state, "draining", False)
    if not is_draining or scope["path"].endswith("/metrics"):
        return original(middleware, scope, receive, send)
    from starlette.responses import JSONResponse

    error = {"message": "The server is stopping.", "type": "ServiceUnavailableError", "code": 503}
    return JSONResponse({"error": error}, 503, {"Retry-After": "10"})(scope, receive, send)
