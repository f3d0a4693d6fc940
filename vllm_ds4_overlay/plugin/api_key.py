"""A middleware that asks for the API key on every route but two.

vLLM's own guards a list of prefixes, and leaves routes such as /invocations and /tokenize open.
"""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from vllm_ds4_overlay.plugin.front_end import api_keys

_OPEN_ROUTES = ("/health", "/metrics")


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not _may_pass(scope):
            app = JSONResponse({"error": "Unauthorized"}, status_code=401)
        await app(scope, receive, send)


def _may_pass(scope: Scope) -> bool:
    headers, root = Headers(scope=scope), scope.get("root_path", "")
    path = scope["path"].removesuffix("/")
    if any(path in (route, root + route) for route in _OPEN_ROUTES):
        return True
    # A browser sends no key with a preflight, which vLLM answers without running any route.
    preflight = "origin" in headers and "access-control-request-method" in headers
    if preflight and scope.get("method") == "OPTIONS":
        return True
    keys = api_keys(scope["app"].state.args)
    return not keys or AuthenticationMiddleware(scope["app"], keys).verify_token(headers)
