"""One HTTP request on a connection of its own, whose body goes to a callback as it arrives.

A general client queues each event and wakes a task to read it. That costs more than all the rest
of the work on the event, and delays its timestamp. Parsing is llhttp's, as in vLLM's server.
"""

import asyncio
import functools
import ssl
from collections.abc import Callable, Mapping
from urllib.parse import quote, urlsplit

import httptools

_CONNECT_S = 30
_tls = functools.cache(ssl.create_default_context)


class _Response(asyncio.Protocol):
    def __init__(self, consume: Callable[[bytes], None]) -> None:
        self.done: asyncio.Future[tuple[int, str]] = asyncio.get_running_loop().create_future()
        self._consume, self._status, self._refusal = consume, 0, bytearray()
        self._ends_at_close = True
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._finish(error.__context__)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._finish(ConnectionError("the answer is not HTTP"))

    def connection_lost(self, error: Exception | None) -> None:
        if self._status and self._ends_at_close and not error:
            self.on_message_complete()
        self._finish(error or ConnectionError("the server closed the connection"))

    def on_header(self, name: bytes, _: bytes) -> None:
        self._ends_at_close &= name.lower() not in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self._status == 200:
            self._consume(data)
        else:
            self._refusal += data

    def on_message_complete(self) -> None:
        if self._status >= 200:  # the real answer follows an informational one
            self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        if self.done.done():
            return
        if error:
            self.done.set_exception(error)
        else:
            self.done.set_result((self._status, self._refusal.decode(errors="replace")))


async def exchange(
    url: str, headers: Mapping[str, str], body: bytes | None, consume: Callable[[bytes], None]
) -> tuple[int, str]:
    """GET, or POST where there is a body. Gives the status, and the text of any but a 200."""
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    headers = {"Host": parts.netloc, "Connection": "close", **headers}
    if body is not None:
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
    lines = [f"{'GET' if body is None else 'POST'} {quote(parts.path, '/%:@')} HTTP/1.1"]
    lines += [*(f"{name}: {value}" for name, value in headers.items()), "", ""]
    response = _Response(consume)
    try:
        async with asyncio.timeout(_CONNECT_S):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: response,
                parts.hostname or "",
                parts.port or (443 if secure else 80),
                ssl=_tls() if secure else None,
            )
    except BaseException:
        response.done.cancel()
        raise
    try:
        transport.write("\r\n".join(lines).encode() + (body or b""))
        return await response.done
    finally:
        transport.abort()
