"""What a server takes from the shell that starts it. systemd gives a service none of that."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch.secrets import is_secret, redact
from vllm_ds4_overlay.units import KIB

# Where programs, libraries, certificates and files are, beside what a profile passes on.
_PLACES = re.compile(
    r"HOME|PATH|LIBRARY_PATH|CPATH|CC|CXX|XDG_(STATE|CONFIG)_HOME|SSL_CERT_(FILE|DIR)"
    r"|(REQUESTS|CURL)_CA_BUNDLE|(https?|all|no)_proxy|ALL_PROXY|DO_NOT_TRACK"
)
_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)", re.ASCII)
_SET_BY_SYSTEMD = {"USER", "LOGNAME", "SHELL"}
_SET_BY_A_SHELL = {"PWD", "OLDPWD", "SHLVL", "HOSTNAME", "_"}
_LONGEST_SCRIPT_BYTES = 64 * KIB


def shaping(env: Mapping[str, str]) -> dict[str, str]:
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
    wanted = shaping(env) | {name: env[name] for name in filter(_PLACES.fullmatch, env)}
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
