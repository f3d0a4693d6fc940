"""Asks the API for its health, from a thread, so that a slow answer delays no decision."""

import http.client
import ssl
import threading
from collections.abc import Callable

from vllm_ds4_overlay.supervisor.log import write
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.service import Endpoint
from vllm_ds4_overlay.supervisor.view import Answer, Probe

_STARTING_INTERVAL = 0.25


class Prober:
    """One to a run, so that no answer of an earlier run can count for this one."""

    def __init__(self, endpoint: Endpoint, policy: Policy, changed: Callable[[], None]) -> None:
        self.latest = Probe()
        self._endpoint, self._policy, self._changed = endpoint, policy, changed
        self._closing = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        served = False
        while True:
            answer, detail = ask(self._endpoint, self._policy.probe_timeout)
            failures = 0 if answer is Answer.OK else self.latest.failures + 1
            self.latest = Probe(answer, detail, failures)
            if answer is Answer.OK and not served:
                served = True
                self._changed()
                if detail:
                    write(f"vllm-ds4: warning: {detail}; any answer below 500 counts as alive")
            if self._closing.wait(self._policy.probe_interval if served else _STARTING_INTERVAL):
                return


def ask(endpoint: Endpoint, timeout: float) -> tuple[Answer, str]:
    """The standard library's client: it ignores proxy variables, and costs little memory."""
    connection = http.client.HTTPConnection(endpoint.host, endpoint.port, timeout)
    if endpoint.scheme == "https":
        # Nothing is sent or trusted, and a certificate rarely names the local address.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(
            endpoint.host, endpoint.port, timeout=timeout, context=context
        )
    try:
        connection.request("GET", endpoint.path)
        with connection.getresponse() as response:
            status = response.status
    except ConnectionRefusedError:
        return Answer.CLOSED, f"port {endpoint.port} is closed"
    except TimeoutError:
        return Answer.TIMEOUT, f"{endpoint.path} did not answer within {timeout:.0f} s"
    except (OSError, http.client.HTTPException) as error:
        return Answer.ERROR, f"{endpoint.path} failed with {error!r}"
    finally:
        connection.close()
    detail = "" if status < 300 else f"{endpoint.path} answered {status}"
    return Answer.OK if status < 500 else Answer.ERROR, detail
