"""What is to be kept alive: a profile's launch, or any command with a URL."""

import base64
import hashlib
import math
import os
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.files import read_small
from vllm_ds4_overlay.base.secrets import is_secret, redact, secrets_in
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.base.values import (
    SWITCHES,
    format_url,
    is_loopback,
    option,
    read_address,
    split_url,
)
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.launch.flags import CONFIG, Options, is_vllm_serve, options_in, without_flag
from vllm_ds4_overlay.supervisor.messages import Checks, Job
from vllm_ds4_overlay.supervisor.policy import Drain, Policy
from vllm_ds4_overlay.supervisor.systemd import NOTIFY_VARIABLES, server_variables

if TYPE_CHECKING:
    from vllm_ds4_overlay.launch.command import Launch


@dataclass(frozen=True)
class ApiAddress:
    scheme: str
    host: str
    port: int
    path: str = field(repr=False)  # what is probed
    authorization: str = field(default="", repr=False)  # the header, should the path ask for one

    @classmethod
    def parse(cls, url: str) -> "ApiAddress":
        try:
            parts = split_url(url)
            if not re.fullmatch(r"[!-~]+", url):
                raise ValueError
        except ValueError:
            shown = redact(re.sub(r"(://|^)(?!\w+://).*@", r"\1", url))
            raise BadInputError(
                f"{shown!r} is not a URL: write it like http://127.0.0.1:8000"
            ) from None
        path = parts.path + (f"?{parts.query}" if parts.query else "")
        base = path.rstrip("/") in ("", "/v1")
        login = unquote(parts.netloc.rpartition("@")[0]).encode()
        basic = f"Basic {base64.b64encode(login).decode()}" if login else ""
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return cls(parts.scheme, parts.hostname or "", port, "/health" if base else path, basic)

    def with_key(self, key: str | None) -> "ApiAddress":
        if self.authorization or not (key and key.isprintable()):
            return self
        return replace(self, authorization=f"Bearer {key}")

    @property
    def url(self) -> str:
        return format_url(self.scheme, self.host, self.port)

    @property
    def key(self) -> str:
        """Identifies a service by its host and port, whatever its profile is called."""
        local = is_loopback(self.host) or self.host in ("0.0.0.0", "::")
        host = "localhost" if local else re.sub(r"[^\w.]", "-", self.host)[:100]
        return f"{host}-{self.port}"


@dataclass(frozen=True)
class ServiceNode:
    """One node: its name, the command that starts its agent, and that agent's job."""

    name: str
    agent: tuple[str, ...]
    job: Job
    secrets: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class ProfileFile:
    path: str  # absolute, with its links not followed, so that one may be pointed elsewhere
    digest: str = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "ProfileFile":
        return cls(str(path.absolute()), hashlib.sha256(read_small(path, MIB)).hexdigest())


@dataclass(frozen=True)
class Service:
    name: str
    endpoint: ApiAddress
    nodes: tuple[ServiceNode, ...]  # the head first
    identity: str  # the same for two starts that would serve the same thing in the same way
    drain: Drain
    metrics: tuple[str, int] | None = None
    profile: ProfileFile | None = None

    def with_metrics(self, host: str, port: int) -> "Service":
        if port == self.endpoint.port:
            raise BadInputError(f"--metrics-port {port} is the API's own port; choose another")
        address = (option("--metrics-host", host, read_address) or host, port)
        return replace(self, metrics=address, identity=f"{self.identity} {address}")


@dataclass(frozen=True)
class Workers:
    """How an agent is started on another node."""

    ssh: str
    python: str | None
    container: str | None

    def command(self) -> str:
        if self.container is None:
            return shlex.join(["exec", self.python or sys.executable, *_AGENT])
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", self.container, re.ASCII):
            raise BadInputError(f"--remote-container {self.container!r} is not a container's name")
        inside = ["docker", "exec", "--interactive", self.container]
        return shlex.join(["exec", *inside, self.python or "python3", *_AGENT])


_AGENT = ("-P", "-m", "vllm_ds4_overlay.supervisor.agent")
_SAYS_WHERE = ("--host", "--uds", "--headless")
_API_KEY, _DRAIN = "--api-key", "--shutdown-timeout"
_DRAIN_SECONDS = 60
_VLLM_STEP_SECONDS = 300
_NO_LIMIT_SECONDS = 10**6


def of_command(
    url: str, argv: Sequence[str], policy: Policy, checks: Checks | None = None
) -> Service:
    env, options = dict(os.environ), options_in(argv)
    keys = [key for key in options.get(_API_KEY) or () if key and isinstance(key, str)]
    secrets = (*keys, *_secrets(env, [*argv, url]))
    # Every user can read a command line, and vLLM takes a single key from its environment too.
    # There it would lose to a key in a --config file.
    keyless = without_flag(_API_KEY, argv)
    others = options_in(keyless).keys()
    if Path(argv[0]).name == "vllm" and len(keys) == 1 and not others & {_API_KEY, CONFIG}:
        env["VLLM_API_KEY"], argv = keys[0], keyless
    key = keys[0] if keys else env.get("VLLM_API_KEY")
    says_where = CONFIG in options or any(map(options.get, _SAYS_WHERE))
    if is_vllm_serve(argv) and not (key or says_where):
        raise BadInputError(
            "without --host, vLLM listens on every interface, and this command has no API key. "
            "Add --host 127.0.0.1, set VLLM_API_KEY, or add --host 0.0.0.0 if that is meant."
        )
    endpoint = ApiAddress.parse(url).with_key(key)
    unseen = options.get("--nnodes", 1) != 1 or "--data-parallel-address" in options
    drain, drain_flags = _drain(options, argv)
    job = _job(endpoint, 0, (*argv, *drain_flags), env, policy)
    job = replace(job, defaults=_lifted_limits(policy, options, unseen), checks=checks)
    nodes = (ServiceNode("head", (sys.executable, *_AGENT), job, secrets),)
    name = redact(argv[0].rpartition("/")[2], secrets)
    return Service(name, endpoint, nodes, _identity(endpoint, nodes, policy), drain)


def of_launch(
    launch: "Launch", policy: Policy, workers: Workers, checks: Sequence[Checks] = ()
) -> Service:
    """The service of a profile's launch. `checks` has one for each node, or none."""
    from vllm_ds4_overlay.launch.command import process_environment

    endpoint, nodes = ApiAddress.parse(launch.url).with_key(launch.api_key), []
    cluster, shared = launch.deployment.cluster, launch.deployment.shared
    secrets = (*launch.secrets, *_secrets(os.environ, launch.secrets))
    drain, drain_flags = _drain(launch.nodes[0].options, launch.nodes[0].argv)
    for n, node in enumerate(launch.nodes):
        env = {**node.env, **node.secrets} if n else process_environment(node)
        job = replace(
            _job(endpoint, n, node.argv if n else (*node.argv, *drain_flags), env, policy),
            own_vllm=True,
            address=node.address,
            checkpoint=launch.deployment.checkpoint(n) if cluster.nodes > 1 else None,
            defaults=_lifted_limits(policy, node.options, unseen_nodes=False),
            checks=checks[n] if checks else None,
        )
        if n == 0:
            nodes.append(ServiceNode("head", (sys.executable, *_AGENT), job, secrets))
            continue
        if node.host is None:
            raise BadInputError(f"node {n} cannot be reached: set NODE{n}_ADDRESS or NODE{n}_SSH")
        head = (str(cluster.addresses[0]), shared.master_port)
        job = replace(job, remote=True, rendezvous=head, silence_timeout=policy.stall_timeout)
        agent = _over_ssh(workers, node.host, policy)
        nodes.append(ServiceNode(f"node {n} ({node.host})", agent, job, secrets))
    return Service(launch.name, endpoint, tuple(nodes), _identity(endpoint, nodes, policy), drain)


def _secrets(env: Mapping[str, str], words: Sequence[str]) -> tuple[str, ...]:
    found = secrets_in(words)
    for name, value in env.items():
        # Hiding a switch's "1" would garble the log. A log takes a key of several lines apart.
        if is_secret(name, value if "@" in value else "") and value.lower() not in SWITCHES:
            found += value.splitlines()
    return tuple(found)


def _may_have_several_apis(options: Options) -> bool:
    counts = ("--data-parallel-size", "--api-server-count")
    return CONFIG in options or any(options.get(count) not in (None, 1) for count in counts)


def _drain(options: Options, argv: Sequence[str]) -> tuple[Drain, list[str]]:
    """The wait for running requests, and the flag to add so that vLLM does the waiting."""
    given = options.get(_DRAIN)
    # With several API servers, vLLM closes them before its engines drain.
    by_vllm = is_vllm_serve(argv) and not _may_have_several_apis(options)
    drain = Drain(given if isinstance(given, int) else _DRAIN_SECONDS, by_vllm)
    return drain, [f"{_DRAIN}={drain.seconds}"] * (by_vllm and _DRAIN not in options)


def _lifted_limits(policy: Policy, options: Options, unseen_nodes: bool) -> dict[str, str]:
    """Raises vLLM's own time limits, which cannot tell a server that compiles from a stuck one."""
    limits = {}
    if _may_have_several_apis(options):  # it applies only then, and is in the compile cache's key
        limits["VLLM_ENGINE_READY_TIMEOUT_S"] = str(_NO_LIMIT_SECONDS)
    # Where some ranks send no heartbeat, these are what notices a stuck step.
    if not (unseen_nodes or "ray" in options.values()):
        seconds = str(max(math.ceil(policy.busy_timeout), _VLLM_STEP_SECONDS))
        limits["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = limits[Variable.ALLREDUCE_TIMEOUT] = seconds
        limits[Variable.ALLREDUCE_STARTUP_TIMEOUT] = str(_NO_LIMIT_SECONDS)  # it ends a warm-up too
    return limits


def _identity(endpoint: ApiAddress, nodes: Sequence[ServiceNode], policy: Policy) -> str:
    parts: list[object] = [endpoint.scheme, endpoint.path, policy]
    for node in nodes:
        # A relative path is another file in another folder.
        files = [os.path.realpath(w) for w in node.job.argv if w[:1] != "/" and os.path.exists(w)]  # noqa: PTH110  Path's own raises on a long word
        parts += [node.agent, node.job.argv, files, sorted(server_variables(node.job.env).items())]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _job(
    endpoint: ApiAddress, n: int, argv: Sequence[str], env: Mapping[str, str], policy: Policy
) -> Job:
    env = {name: value for name, value in env.items() if name not in NOTIFY_VARIABLES}
    key = f"{socket.gethostname()}-{endpoint.key}-{n}"
    api = None if n else (endpoint.host, endpoint.port)
    return Job(key, tuple(argv), env, api=api, grace=policy.fault_stop_timeout)


def _over_ssh(workers: Workers, host: str, policy: Policy) -> tuple[str, ...]:
    ssh = workers.ssh
    try:
        program = shlex.split(ssh)
    except ValueError as error:
        raise BadInputError(f"--ssh {ssh!r}: {error}") from None
    if not program or shutil.which(program[0]) is None:
        raise BadInputError(f"{ssh!r} is not a program: install OpenSSH's client, or set --ssh")
    # ssh keeps the first value of an option, so the user's come first. A shared connection
    # would keep the agent's input open after our own ssh has gone.
    options = {
        "BatchMode": "yes",
        "ControlPath": "none",
        "ConnectTimeout": 10,
        "ServerAliveInterval": math.ceil(policy.stall_timeout / 3),
    }
    flags = [f"-o{name}={value}" for name, value in options.items()]
    return (*program, "-T", *flags, "--", host, workers.command())
