"""The status as Prometheus metrics. No label holds a user's text, so none can hold a secret."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.supervisor.faults import RESTART_CAUSES
from vllm_ds4_overlay.supervisor.machine import Phase
from vllm_ds4_overlay.supervisor.sockets import Document


@contextlib.contextmanager
def serve_metrics(host: str, port: int, describe: Callable[[], Document]) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Status(describe))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise BadInputError(
            f"cannot serve metrics on {host} port {port}: {error.strerror}. "
            "Change --metrics-port or --metrics-host"
        ) from None
    with server:
        try:
            yield
        finally:
            server.shutdown()


class _Status(Collector):
    def __init__(self, describe: Callable[[], Document]) -> None:
        self._describe = describe

    def collect(self) -> Iterator[Metric]:
        status = self._describe()
        state = GaugeMetricFamily("ds4_supervisor_state", "1 for its state.", labels=["state"])
        for phase in Phase:
            state.add_metric([phase], int(phase == status["state"]))
        restarts = CounterMetricFamily(
            "ds4_supervisor_restarts", "Restarts of the server, by cause.", labels=["cause"]
        )
        for cause in RESTART_CAUSES:  # at 0 from the start, or `increase` would miss the first
            restarts.add_metric([cause], status["restart_causes"].get(cause, 0))
        steps = CounterMetricFamily(
            "ds4_supervisor_steps", "Steps that a process has finished.", labels=["process"]
        )
        for process in (*status["engines"], *status["ranks"]):
            steps.add_metric([process["name"].removeprefix("the ")], process["finished"])
        yield from (state, restarts, steps)
        yield _moment("state", "When it entered its state.", status["since"])
        if failure := status["last_failure"]:
            yield _moment("last_failure", "When the server last failed.", failure["at"])
        yield GaugeMetricFamily(
            "ds4_supervisor_loop_age_seconds",
            "Time since it last judged the server.",
            status["age"],
        )


def _moment(name: str, about: str, timestamp: str) -> Metric:
    seconds = datetime.fromisoformat(timestamp).timestamp()
    return GaugeMetricFamily(f"ds4_supervisor_{name}_timestamp_seconds", about, seconds)
