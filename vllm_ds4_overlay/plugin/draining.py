"""Turns new requests away while a supervised vLLM lets its running ones end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_ds4_overlay.plugin.hooks import Hook

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send


def _turn_away(
    original: Callable[..., object], middleware: object, scope: Scope, receive: Receive, send: Send
) -> object:
    is_draining = scope["type"] == "http" and getattr(scope["app"].state, "draining", False)
    if not is_draining or scope["path"].endswith("/metrics"):
        return original(middleware, scope, receive, send)
    from starlette.responses import JSONResponse

    error = {"message": "The server is stopping.", "type": "ServiceUnavailableError", "code": 503}
    return JSONResponse({"error": error}, 503, {"Retry-After": "10"})(scope, receive, send)


HOOKS = (
    Hook(
        "vllm.entrypoints.serve.elastic_ep.middleware:ScalingMiddleware.__call__",
        ("scope", "receive", "send"),
        wrapper=_turn_away,
        reason="while it drains, vLLM answers a new request with an empty reply or with error 500",
        until="vLLM answers 503 while it drains",
    ),
)
