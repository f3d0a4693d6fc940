"""What is to be kept alive: a profile's launch, or any command with a URL."""

import ipaddress
import itertools
import math
import os
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch.entries import is_secret
from vllm_ds4_overlay.supervisor.messages import Job
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.systemd import NOTIFY_VARIABLES

if TYPE_CHECKING:
    from vllm_ds4_overlay.launch.command import Launch


@dataclass(frozen=True)
class Endpoint:
    scheme: str
    host: str
    port: int
    path: str  # what is probed

    @classmethod
    def parse(cls, url: str) -> "Endpoint":
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            default_port = {"http": 80, "https": 443}[parts.scheme]
            host, port = parts.hostname or "", parts.port
            if not host.encode("idna") or port == 0 or not re.fullmatch(r"[!-~]+", url):
                raise ValueError
        except (KeyError, ValueError):
            shown = re.sub(r"[^/]*@", "", url)  # without a password
            raise BadInputError(
                f"{shown!r} is not a URL: write it like http://127.0.0.1:8000"
            ) from None
        path = parts.path + (f"?{parts.query}" if parts.query else "")
        base = path.rstrip("/") in ("", "/v1")
        return cls(parts.scheme, host, port or default_port, "/health" if base else path)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def key(self) -> str:
        """A service is known by its port, whatever its profile is called."""
        try:
            address = ipaddress.ip_address(self.host)
            local = address.is_loopback or address.is_unspecified
        except ValueError:
            local = self.host == "localhost"
        host = "localhost" if local else re.sub(r"[^\w.]", "-", self.host)[:100]
        return f"{host}-{self.port}"


@dataclass(frozen=True)
class Place:
    """One node: its name, the command that starts its keeper, and that keeper's job."""

    name: str
    keeper: tuple[str, ...]
    job: Job
    secrets: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Service:
    name: str
    endpoint: Endpoint
    places: tuple[Place, ...]  # the head first


_SHORTEST_GUESSED_SECRET = 8  # hiding a switch's "1" would garble the log
_KEEPER = ("-P", "-m", "vllm_ds4_overlay.supervisor.keeper")


def of_command(url: str, argv: Sequence[str], policy: Policy) -> Service:
    endpoint = Endpoint.parse(url)
    head = _head(endpoint, argv, os.environ, policy)
    return Service(argv[0].rpartition("/")[2], endpoint, (head,))


def of_launch(launch: "Launch", policy: Policy, ssh: str, remote_python: str | None) -> Service:
    from vllm_ds4_overlay.launch.command import process_environment

    endpoint, places = Endpoint.parse(launch.url), []
    for n, node in enumerate(launch.nodes):
        if n == 0:
            place = _head(endpoint, node.argv, process_environment(node), policy)
        elif node.host is None:
            raise BadInputError(f"node {n} cannot be reached: set NODE{n}_ADDRESS or NODE{n}_SSH")
        else:
            job = replace(
                _job(endpoint, n, node.argv, {**node.env, **node.secrets}, policy),
                remote=True,
                rendezvous=_rendezvous(node.argv),
                silence_timeout=policy.stall_timeout,
            )
            keeper = _over_ssh(ssh, node.host, remote_python or sys.executable, policy)
            place = Place(f"node {n} ({node.host})", keeper, job)
        job = replace(place.job, address=node.address, compared=len(launch.nodes) > 1)
        places.append(replace(place, job=job, secrets=(*node.secrets.values(), *place.secrets)))
    return Service(launch.name, endpoint, tuple(places))


def _head(endpoint: Endpoint, argv: Sequence[str], env: Mapping[str, str], policy: Policy) -> Place:
    env = {name: value for name, value in env.items() if name not in NOTIFY_VARIABLES}
    job = replace(_job(endpoint, 0, argv, env, policy), api=(endpoint.host, endpoint.port))
    found = [*secrets_in(argv), *(value for name, value in env.items() if is_secret(name, value))]
    secrets = tuple(secret for secret in found if len(secret) >= _SHORTEST_GUESSED_SECRET)
    return Place("head", (sys.executable, *_KEEPER), job, secrets)


def secrets_in(words: Sequence[str]) -> list[str]:
    """What a command line gives as `--api-key K`, `--api-key=K`, `HF_TOKEN=T` or a URL's login."""
    found, flag = [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            flag = "" if equals else word
        if not equals and not word.startswith("-"):
            name, value = flag, word
        if value and is_secret(name.replace("-", "_"), value if "://" in value else ""):
            found.append(value)
    return found


def _job(
    endpoint: Endpoint, n: int, argv: Sequence[str], env: Mapping[str, str], policy: Policy
) -> Job:
    key = f"{socket.gethostname()}-{endpoint.key}-{n}"
    return Job(key, tuple(argv), env, grace=policy.fault_stop_timeout)


def _rendezvous(argv: Sequence[str]) -> tuple[str, int] | None:
    after = dict(itertools.pairwise(argv))
    if "--master-addr" not in after:
        return None
    return after["--master-addr"], int(after.get("--master-port", 29501))


def _over_ssh(ssh: str, host: str, python: str, policy: Policy) -> tuple[str, ...]:
    try:
        program = shlex.split(ssh)
    except ValueError as error:
        raise BadInputError(f"--ssh {ssh!r}: {error}") from None
    if not program or shutil.which(program[0]) is None:
        raise BadInputError(f"{ssh!r} is not a program: install OpenSSH's client, or set --ssh")
    # ssh keeps the first value of an option, so the user's come first. A shared connection
    # would keep the keeper's input open after our own ssh has gone.
    options = {
        "BatchMode": "yes",
        "ControlPath": "none",
        "ConnectTimeout": 10,
        "ServerAliveInterval": math.ceil(policy.stall_timeout / 3),
    }
    flags = [f"-o{name}={value}" for name, value in options.items()]
    return (*program, "-T", *flags, "--", host, shlex.join(["exec", python, *_KEEPER]))
