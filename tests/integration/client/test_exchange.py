"""HTTP's ways to end a body, against a socket that writes them byte for byte."""

import asyncio

import pytest
import uvloop

from vllm_ds4_overlay.client.exchange import exchange

OK = b"HTTP/1.1 200 OK\r\n"


def fetch(answer):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async def main():
        async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
            body = bytearray()
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/a b"
            return *await exchange(url, {}, None, body.extend), body

    return uvloop.run(main())


@pytest.mark.parametrize(
    "answer",
    [
        OK + b"Content-Length: 4\r\n\r\nbody",
        OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nb\r\n3\r\nody\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nbody",
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"Content-Length: 4\r\n\r\nbody",
    ],
)
def test_a_whole_body_arrives(answer):
    assert fetch(answer) == (200, "", b"body")


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"SSH-2.0-OpenSSH\r\n",
        OK + b"Content-Length: 5\r\n\r\nbody",
        OK + b"Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n",
    ],
)
def test_a_broken_answer_is_never_taken_for_a_whole_one(answer):
    with pytest.raises(ConnectionError):
        fetch(answer)


def test_a_redirect_is_not_followed():
    answer = b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\nmoved"
    assert fetch(answer) == (302, "moved", b"")
