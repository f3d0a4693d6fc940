"""Which variables of the caller's environment are keys, and which only look like them."""

import os
import re
from collections.abc import Container, Iterator, Mapping

from vllm_ds4_overlay.base.values import guess
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.launch import keys
from vllm_ds4_overlay.launch.entries import Entry, Layer
from vllm_ds4_overlay.launch.vllm_options import flag_of_key

# The server reads these by itself, so they count even without --from-env.
_READ_BY_THE_SERVER = (Variable.LAYOUT, Variable.ALLREDUCE, "VLLM_PP_LAYER_PARTITION")
# Names of flags that other programs also use for variables of their own.
_TOO_COMMON = re.compile(
    r"CONFIG|CONVERT|GRPC|GRPC_PORT|MIDDLEWARE|RUNNER|UDS|WATERMARK|ADDRESS|SSH"
    r"|LOG_LEVEL|ROOT_PATH|DOWNLOAD_DIR|SHUTDOWN_TIMEOUT|ALLOWED_(ORIGINS|METHODS|HEADERS)"
)
# What a launcher for this model calls its settings.
_LIKE_A_SETTING = re.compile(
    r"(DSPARK|MTP|DRAFT|SPEC|SPECULATIVE|PCIE|ALLREDUCE|KV|CUDAGRAPH|MOE|ATTENTION|TP|PP|DP|EP"
    r"|GPU_MEM|MAX_(MODEL|NUM|BATCHED)|SERVED_MODEL|PREFIX_CACHE|EXTRA_VLLM|SERVE)_\w+"
    r"|MODEL_(NAME|DIR|REPO|LEN)|PREFIX_CACHE|(NUM|N)_GPUS|GPU_(IDS|COUNT)"
)
_QUOTED = re.compile(r"""\s*(["'])[^"']*\1\s*(#.*)?""")
_OF_KUBERNETES = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)|PORT(_\d+_(TCP|UDP)\w*)?)")


def key_entries(environment: Mapping[str, str], in_file: Container[str]) -> Iterator[Entry]:
    """The entries that `--from-env` takes. A misspelt key is taken too, and so refused."""
    for key, value in environment.items():
        quoted = _QUOTED.fullmatch(value)
        taken = value and key.isupper() and _is_key(key, value, in_file)
        if taken or (quoted and keys.is_passed(key)):
            entry = Entry(key, value, "environment", Layer.ENVIRONMENT, frozenset([key]))
            if quoted:
                raise entry.error("still has its quotes, as `env` and --env-file keep them")
            yield entry


def server_entries() -> Iterator[Entry]:
    for name in _READ_BY_THE_SERVER:
        if value := os.environ.get(name):
            yield Entry(name, value, "environment", Layer.INHERITED)
    if host := Variable.DEFAULT_HOST.text():
        yield Entry("HOST", host, f"from {Variable.DEFAULT_HOST}", Layer.INHERITED)


def looks_like_key(key: str, value: str) -> bool:
    """Whether a variable looks like a key, even one so common that `--from-env` leaves it."""
    return _is_key(key, value, ()) or bool(_TOO_COMMON.fullmatch(key) and flag_of_key(key))


def _is_key(key: str, value: str, in_file: Container[str]) -> bool:
    """Whether `--from-env` takes it. A passed variable counts only if the file would hide it."""
    node, name = keys.split_key(key)
    if key == "HOST":
        # A bare name may be the machine's, from csh, or a compiler's, from conda. It is left only
        # where that falls back to loopback.
        is_name = re.fullmatch(r"(?![\d.]+$|localhost$)[\w.-]+", value)
        return not is_name or bool(Variable.DEFAULT_HOST.text())
    if node is not None:
        return keys.is_known(name)
    if _TOO_COMMON.fullmatch(name) or value.startswith("tcp://"):
        return False
    if name in keys.FIELD_OF_KEY or name in in_file or name in keys.FOREIGN or flag_of_key(name):
        return True
    if keys.is_known(name) or _OF_KUBERNETES.fullmatch(name):
        return False
    misspelt = len(name) > len("GPUS_ID") and guess(name, keys.FIELD_OF_KEY, likeness=0.9)
    return bool(misspelt or _LIKE_A_SETTING.fullmatch(name))
