"""Reads a profile again for `restart`, and tries it on every node while the server still runs."""

import time
from collections.abc import Callable
from dataclasses import replace

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.supervisor.link import Link
from vllm_ds4_overlay.supervisor.machine import differences
from vllm_ds4_overlay.supervisor.messages import TICK_SECONDS, Stage
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.service import Service, ServiceNode

_TRIAL_SECONDS = 120


def reread(old: Service, read: Callable[[], Service], policy: Policy, is_serving: bool) -> Service:
    """The service as its profile now gives it. Raises if that cannot take the old one's place."""
    new = read()
    if new.endpoint.key != old.endpoint.key:
        raise BadInputError(
            f"a supervisor cannot move from {old.endpoint.url} to {new.endpoint.url}; "
            "stop it, and start it again"
        )
    if is_serving and new.nodes != old.nodes and (obstacle := _obstacle(new, policy)):
        raise BadInputError(obstacle)
    return new


def _obstacle(service: Service, policy: Policy) -> str:
    """What would keep the nodes from starting, as found by agents that are never launched."""
    links = [Link(_beside_server(node), policy, lambda: None) for node in service.nodes]
    try:
        for link in links:
            link.connect(time.monotonic())
        deadline = time.monotonic() + _TRIAL_SECONDS
        while time.monotonic() < deadline:
            nodes = [link.poll(time.monotonic(), measure=False) for link in links]
            if told := [f"{n.name}: {n.report.detail}" for n in nodes if n.report.detail]:
                return "; ".join(told)
            if all(node.report.stage is Stage.PREPARED for node in nodes):
                return differences(nodes)
            time.sleep(TICK_SECONDS / 5)
        return "a node's checks have not ended; its disk may be hung"
    finally:
        for link in links:
            link.end()


def _beside_server(node: ServiceNode) -> ServiceNode:
    job = node.job
    checks = job.checks and job.checks.beside_server()
    return replace(
        node, job=replace(job, key=f"{job.key}-trial", api=None, rendezvous=None, checks=checks)
    )
