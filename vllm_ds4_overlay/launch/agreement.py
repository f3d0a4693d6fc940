"""What must be the same on every node. `serve` and `supervise` both go by this."""

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from vllm_ds4_overlay.base.secrets import is_secret
from vllm_ds4_overlay.base.variables import Variable

_PACKAGES = (
    *("vllm", "vllm-ds4-overlay", "torch", "triton", "flashinfer-python"),
    *("nvidia-nccl-cu12", "nvidia-nccl-cu13"),
)
# Ranks that differ in these choose other shapes, kernels or collectives, and wait for each other
# for ever. A variable of vLLM's that is not known to be local counts, so a new one is safe.
_SHARED = re.compile(
    rf"VLLM_\w+|{Variable.LAYOUT}|{Variable.SIM}|{Variable.ALLREDUCE}\w*"
    rf"|{Variable.SPLIT_INDEXER}|{Variable.AMPERE}"
    r"|NCCL_(ALGO|PROTO|NET|IB_DISABLE|BUFFSIZE|M(IN|AX)_(NCHANNELS|CTAS))"
)
_LOCAL = re.compile(
    # Where a node keeps things, its addresses and devices, and how long it waits.
    r"\w+_(DIR|PATH|ROOT|FOLDER|CACHE|HOST|IP|PORT|RANK|RANK_LOCAL|THREADS|P2P|P2P_CHECK)"
    r"|\w+_TIMEOUT\w*|VLLM_(GPU_NIC|NIC|CPU|WSL2)_\w+|VLLM_ENABLE_CUDA_COMPATIBILITY"
    # What it logs and reports, and how it was built.
    r"|\w+_(LOG|LOGGING|DEBUG|USAGE|TRACE|BUILD)(_\w+)?|\w+_(INTERVAL|PREFIX|PROFILING|PRECOMPILED)"
    r"|VLLM_(DO_NOT_TRACK|IMAGE_TAG|WORKER_MULTIPROC_METHOD|USE_MODELSCOPE)"
    # What only the head's API reads.
    r"|VLLM_(HTTP|MEDIA|CHAT_TEMPLATE|TOOL)_\w+|VLLM_(SERVER_DEV_MODE|KEEP_ALIVE_ON_ENGINE_DEATH)"
    r"|VLLM_(ENABLE_RESPONSES_API_STORE|ENFORCE_STRICT_TOOL_CALLING|SKIP_MODEL_NAME_VALIDATION)"
)


def must_match(variable: str) -> bool:
    return bool(_SHARED.fullmatch(variable)) and not (
        _LOCAL.fullmatch(variable) or is_secret(variable)
    )


def shared_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables of this environment that must match. An empty one counts as unset."""
    return {name: value for name, value in sorted(env.items()) if value and must_match(name)}


def node_facts(env: Mapping[str, str], checkpoint: str) -> dict[str, str]:
    """All that this host must have in common with the other nodes."""
    from importlib import metadata  # an agent on a single node does without its megabytes

    facts = shared_variables(env) | {"the model's config.json": _config_digest(Path(checkpoint))}
    for package in _PACKAGES:
        found = next(iter(metadata.distributions(name=package)), None)
        facts[package] = found.version if found else "not installed"
    return facts


def _config_digest(model: Path) -> str:
    try:
        config = json.loads((model / "config.json").read_bytes())
    except PermissionError:
        return "not readable by this user"
    except OSError:
        return "not in a local folder"
    except ValueError:
        return "not valid JSON"
    return f"{zlib.crc32(json.dumps(config, sort_keys=True).encode()):08x}"
