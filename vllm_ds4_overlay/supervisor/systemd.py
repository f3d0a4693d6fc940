"""The unit, and the notifications that it expects."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.supervisor.policy import Policy
from vllm_ds4_overlay.supervisor.tree import KILL_SECONDS

# The command does not get these, so that it cannot speak for us.
NOTIFY_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_WATCHDOG_SECONDS = 60
_RESTART_SECONDS = 15
_HONOUR_LIMITS = ("# It was told when to give up.", "RestartPreventExitStatus=1")


class Notifier:
    def __init__(self) -> None:
        self._address = re.sub("^@", "\0", os.environ.get("NOTIFY_SOCKET", ""))

    @property
    def under_systemd(self) -> bool:
        return bool(self._address)

    def send(self, *fields: str) -> None:
        if not self._address:
            return
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.setblocking(False)
            text = "\n".join(field.replace("\n", " ") for field in fields)
            out.sendto(text.encode(errors="replace"), self._address)

    def alive(self, status: str, has_served: bool) -> None:
        """systemd's watchdog starts with READY. Until then its start timeout does the same job."""
        state = "READY=1" if has_served else f"EXTEND_TIMEOUT_USEC={_WATCHDOG_SECONDS * 10**6}"
        self.send("WATCHDOG=1", state, f"STATUS={status}")


def unit(name: str, argv: Sequence[str], user: str, policy: Policy, env: Mapping[str, str]) -> str:
    program, *arguments = argv
    # systemd expands variables in arguments, but not in the program's path.
    words = [_quoted(program), *(_quoted(word).replace("$", "$$") for word in arguments)]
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
    """For the settings that take no quotes."""
    if not text.isprintable() or text.endswith(("\\", " ")):
        raise BadInputError(f"systemd cannot express {text!r} in a unit: rename it")
    return text.replace("%", "%%")
