"""Asks the API for its health, from a thread, so that a slow answer delays no decision."""

import contextlib
import http.client
import ssl
import threading
from collections.abc import Callable, Mapping

from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.supervisor.messages import Answer, Probe
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.service import ApiAddress
from vllm_ds4_overlay.supervisor.stderr import warn

_STARTING_INTERVAL = 0.25


class Prober:
    """Probes the API during one run, so that no answer of an earlier run can count."""

    def __init__(self, endpoint: ApiAddress, policy: Policy, changed: Callable[[], None]) -> None:
        self.latest = Probe()
        self._endpoint, self._policy, self._changed = endpoint, policy, changed
        self._headers: dict[str, str] = {}
        self._closing = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        served = False
        while True:
            answer, detail = self._ask()
            failures = 0 if answer is Answer.OK else self.latest.failures + 1
            self.latest = Probe(answer, detail, failures)
            if answer is Answer.OK and not served:
                served = True
                self._changed()
                if detail:
                    warn(f"{detail}; any answer below 500 counts as alive")
            if self._closing.wait(self._policy.probe_interval if served else _STARTING_INTERVAL):
                return

    def _ask(self) -> tuple[Answer, str]:
        endpoint, timeout = self._endpoint, self._policy.probe_timeout
        path = endpoint.path.partition("?")[0]  # a query may hold a key
        try:
            status = _get(endpoint, self._headers, timeout)
            # A refusal says nothing of the server behind it. The key is sent only where it is due.
            if status in (401, 403) and endpoint.authorization and not self._headers:
                self._headers = {"Authorization": endpoint.authorization}
                status = _get(endpoint, self._headers, timeout)
        except ConnectionRefusedError:
            return Answer.CLOSED, f"port {endpoint.port} is closed"
        except TimeoutError:
            return Answer.TIMEOUT, f"{path} did not answer within {timeout:.0f} s"
        except (OSError, http.client.HTTPException) as error:
            return Answer.ERROR, redact(f"{path} failed with {error!r}")
        detail = "" if status < 300 else f"{path} answered {status}"
        return Answer.OK if status < 500 else Answer.ERROR, detail


def _get(endpoint: ApiAddress, headers: Mapping[str, str], timeout: float) -> int:
    """Sends a GET with the standard library, which ignores proxy variables and is small."""
    connection = http.client.HTTPConnection(endpoint.host, endpoint.port, timeout)
    if endpoint.scheme == "https":
        # The server is this host's own command, and its certificate rarely names the address.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(
            endpoint.host, endpoint.port, timeout=timeout, context=context
        )
    with contextlib.closing(connection):
        sent = {name: value.encode(errors="surrogateescape") for name, value in headers.items()}
        connection.request("GET", endpoint.path, headers=sent)
        with connection.getresponse() as response:
            return response.status
