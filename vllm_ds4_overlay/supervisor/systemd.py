"""Writes the unit, with what a server would take from this shell, and notifies systemd."""

import contextlib
import os
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.secrets import is_secret, redact
from vllm_ds4_overlay.base.units import KIB
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.tree import KILL_SECONDS

# The command does not get these, so that it cannot speak for us.
NOTIFY_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_WATCHDOG_SECONDS = 60
_RESTART_SECONDS = 15
_HONOUR_LIMITS = ("# It was told when to give up.", "RestartPreventExitStatus=1")
# Where programs, libraries, certificates and files are, beside what a profile passes on.
_PLACES = re.compile(
    r"HOME|PATH|LIBRARY_PATH|CPATH|CC|CXX|XDG_(STATE|CONFIG)_HOME|SSL_CERT_(FILE|DIR)"
    r"|(REQUESTS|CURL)_CA_BUNDLE|(https?|all|no)_proxy|ALL_PROXY|DO_NOT_TRACK"
)
_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)", re.ASCII)
_SET_BY_SYSTEMD = {"USER", "LOGNAME", "SHELL"}
_SET_BY_A_SHELL = {"PWD", "OLDPWD", "SHLVL", "HOSTNAME", "_"}
_LONGEST_SCRIPT_BYTES = 64 * KIB


class Notifier:
    def __init__(self) -> None:
        self._address = re.sub("^@", "\0", os.environ.get("NOTIFY_SOCKET", ""))

    @property
    def under_systemd(self) -> bool:
        return bool(self._address)

    def alive(self, status: str, has_served: bool, is_stopping: bool = False) -> None:
        """Feeds the watchdog, which starts with READY, and extends a start's or stop's timeout."""
        if not self._address:
            return
        ready = ["READY=1"] * has_served
        more = [f"EXTEND_TIMEOUT_USEC={_WATCHDOG_SECONDS * 10**6}"] * (is_stopping or not ready)
        text = "\n".join(["WATCHDOG=1", *ready, *more, f"STATUS={status}".replace("\n", " ")])
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.setblocking(False)
            out.sendto(text.encode(errors="replace"), self._address)


def unit(name: str, argv: Sequence[str], user: str, policy: Policy, env: Mapping[str, str]) -> str:
    if _quoted(argv[0]) != argv[0]:  # systemd refuses some characters in a program's own path
        argv = ["/bin/sh", "-c", 'exec "$0" "$@"', *argv]
    words = [_quoted(word).replace("$", "$$") for word in argv]
    lines = [
        "[Unit]",
        f"Description=vLLM under vllm-ds4: {_plain(name)}",
        "Wants=network-online.target",
        "After=network-online.target remote-fs.target",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=notify",
        f"ExecStart={' '.join(words)}",
        f"WorkingDirectory={_plain(str(Path.cwd()))}",
        f"User={_plain(user)}",
        "LimitMEMLOCK=infinity",
        *(f"Environment={_quoted(f'{key}={value}')}" for key, value in env.items()),
        "# The supervisor extends this for as long as start-up makes progress.",
        f"TimeoutStartSec={_WATCHDOG_SECONDS}",
        f"WatchdogSec={_WATCHDOG_SECONDS}",
        "# Even a refusal may pass: the model or the program can be on a mount that is late.",
        "Restart=on-failure",
        f"RestartSec={_RESTART_SECONDS}",
        *(_HONOUR_LIMITS if policy.may_give_up else ()),
        "# It stops the ranks in order, and restarts them after an out-of-memory kill.",
        "KillMode=mixed",
        "OOMPolicy=continue",
        "# The supervisor extends this while running requests end.",
        f"TimeoutStopSec={2 * (policy.stop_timeout + KILL_SECONDS + 10):.0f}",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'[\\"]', r"\\\g<0>", word).replace("%", "%%")
    unprintable = re.compile(r"[\0-\x1f\x7f\udc80-\udcff]")  # with bytes that are not UTF-8
    return '"' + unprintable.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", escaped) + '"'


def _plain(text: str) -> str:
    """Escapes text for the settings that take no quotes."""
    if not text.isprintable() or text.endswith(("\\", " ")):
        raise BadInputError(f"systemd cannot express {text!r} in a unit: rename it")
    return text.replace("%", "%%")


def server_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that vLLM and its libraries read."""
    from vllm_ds4_overlay.launch.keys import PASSED_PREFIXES  # `status` does without pydantic

    return {name: value for name, value in env.items() if name.startswith(PASSED_PREFIXES)}


def read_by_command(argv: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """The variables that a command names, in its words or in a script or profile among them."""
    from vllm_ds4_overlay.launch.environment import looks_like_key

    texts = list(argv)
    for path in map(Path, argv):
        with contextlib.suppress(OSError):
            small = path.is_file() and path.stat().st_size <= _LONGEST_SCRIPT_BYTES
            if small and b"\0" not in (data := path.read_bytes()):
                texts.append(data.decode(errors="replace"))
    named = {name for text in texts for name in _REFERENCE.findall(text)} - _SET_BY_A_SHELL
    if any("--from-env" in text for text in texts):
        named |= {name for name in env if looks_like_key(name, env[name])}
    return {name for name in named if env.get(name)}


def unit_environment(
    env: Mapping[str, str],
    referenced: Collection[str],
    replaced: Collection[str],
    secrets: Sequence[str],
) -> dict[str, str]:
    """What a unit must set to launch what this shell would. Raises if no unit can.

    `referenced` are variables that the profile or the command reads, and which may hold anything.
    `replaced` are those that the profile sets by itself.
    """
    wanted = server_variables(env) | {name: env[name] for name in filter(_PLACES.fullmatch, env)}
    secret = {
        name
        for name, value in wanted.items()
        if value
        and (is_secret(name, value) or (name in referenced and redact(value, secrets) != value))
    }
    carried = {name: value for name, value in sorted(wanted.items()) if name not in secret}
    lost = (set(referenced) - carried.keys() - _SET_BY_SYSTEMD) | secret.difference(replaced)
    if lost:
        raise BadInputError(
            f"the unit would start without this shell's {', '.join(sorted(lost))}, and so serve "
            "something else.\nWrite the values in a profile's file, or unset what is not needed."
        )
    return carried
