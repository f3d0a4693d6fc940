"""The Python environment: versions, the plugin, CUDA wheels and vLLM's hook points."""

import platform
import re
from collections.abc import Iterator, Mapping
from importlib import metadata

from packaging.utils import canonicalize_name

from vllm_ds4_overlay.base.child import run_python
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.launch.program import other_vllm, own_script
from vllm_ds4_overlay.policy.finding import Finding, Status
from vllm_ds4_overlay.policy.vllm_release import SUPPORTED, is_supported

PACKAGE, PLUGIN, SIMULATOR = "vllm-ds4-overlay", "ds4_overlay", "ds4_sim"
_SHOWN = (PACKAGE, "vllm", "torch", "flashinfer-python")
_CUDA_BUILD = re.compile(r"(.+)-cu(?:da)?(\d\d)x?")
# The builds of each of these own the same files, so the one installed last wins.
_SHARING_FILES = ("nvidia-nccl", "nvidia-cudnn", "nvidia-cusparselt", "nvidia-nvshmem", "cupy")
_HOOK_PROBE = """
import vllm.config  # so that a broken install is not taken for missing hook points
from vllm_ds4_overlay.base.child import report
from vllm_ds4_overlay.plugin.install import misfits
try:
    from vllm_ds4_overlay.plugin.inventory import all_problems
except ImportError as error:  # the modules that hold the hooks import from vLLM
    report([*misfits(), str(error)])
else:
    report(all_problems())
"""


def installed() -> dict[str, str]:
    found = [(one.name, one.version) for one in metadata.distributions()]
    return {canonicalize_name(name): version for name, version in reversed(found) if name}


def check_versions(versions: Mapping[str, str]) -> Iterator[Finding]:
    listed = [f"{name} {versions[name]}" for name in _SHOWN if name in versions]
    text = ", ".join([*listed, f"Python {platform.python_version()}"])
    fix = f"pip install 'vllm=={SUPPORTED}.*'"
    if "vllm" not in versions:
        yield Finding("versions", Status.FAIL, f"{text}; no vLLM", fix)
    elif not is_supported(versions["vllm"]):
        text += "; this vLLM is not one that the plugin supports"
        yield Finding("versions", Status.WARN, text, fix)
    else:
        yield Finding("versions", Status.OK, text)


def check_path() -> Iterator[Finding]:
    """A profile starts our own vLLM, but a plain `vllm serve` is whichever PATH finds."""
    if other := other_vllm():
        text = f"`vllm` on PATH is {other}, whose environment may lack the plugin"
        yield Finding("versions", Status.WARN, text, f"use `vllm-ds4 serve`, or {own_script()}")


def check_plugin(env: Mapping[str, str]) -> Finding:
    if not metadata.entry_points(group="vllm.general_plugins", name=PLUGIN):
        return Finding("plugin", Status.FAIL, "vLLM cannot find it", f"pip install {PACKAGE}")
    needed = [PLUGIN, SIMULATOR] if Variable.SIM.text(env) else [PLUGIN]
    # vLLM strips no spaces here, and takes an empty list to mean none.
    allowed = env["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in env else needed
    if left_out := ",".join(name for name in needed if name not in allowed):
        text = f"VLLM_PLUGINS={env['VLLM_PLUGINS']!r} excludes {left_out}"
        return Finding("plugin", Status.FAIL, text, "unset it, or add that to it with no spaces")
    return Finding("plugin", Status.OK, f"vLLM will load {' and '.join(needed)}")


def cuda_major(versions: Mapping[str, str]) -> int | None:
    """The CUDA that torch was built for."""
    if local := re.search(r"\+cu(\d\d)", versions.get("torch", "")):
        return int(local[1])
    needs = " ".join(metadata.requires("torch") or ()) if "torch" in versions else ""
    pinned = re.search(r"nvidia-nccl-cu(\d\d)", needs)
    return int(pinned[1]) if pinned else None


def check_wheels(versions: Mapping[str, str], cuda: int | None) -> Finding:
    matches = filter(None, map(_CUDA_BUILD.fullmatch, sorted(versions)))
    builds = {match[0]: int(match[2]) for match in matches if match[1] in _SHARING_FILES}
    if cuda is None:
        return Finding("wheels", Status.SKIP, "torch is not a CUDA build")
    if not (strays := [name for name, major in builds.items() if major != cuda]):
        return Finding("wheels", Status.OK, f"all are for CUDA {cuda}, as torch is")
    families = tuple(name.rpartition("-")[0] for name in strays)
    twins = [f"{n}=={versions[n]}" for n in builds if n not in strays and n.startswith(families)]
    fix = f"pip uninstall {' '.join(strays)}"
    if twins:  # uninstalling takes the shared files away
        fix += f" && pip install --force-reinstall --no-deps {' '.join(twins)}"
    text = f"torch is built for CUDA {cuda}, unlike {', '.join(strays)}"
    harmless = all(name.startswith("cupy") for name in strays)  # only a benchmark uses it
    return Finding("wheels", Status.WARN if harmless or not twins else Status.FAIL, text, fix)


def check_hooks(env: Mapping[str, str], has_gpu: bool, seconds: float) -> Finding:
    """Checks vLLM's hook points. With no GPU, only the simulator imports its NVIDIA code."""
    env = {name: value for name, value in env.items() if name != "VLLM_PLUGINS"}
    env |= {"VLLM_NO_USAGE_STATS": "1"} | ({} if has_gpu else {Variable.SIM: "sm120"})
    outcome = run_python(["-c", _HOOK_PROBE], env, seconds)
    if not outcome.results:
        fix = 'see why `python -c "import vllm"` fails, or raise --timeout'
        return Finding("hooks", Status.FAIL, f"vLLM did not import: {outcome.fault}", fix)
    if problems := outcome.results[0]:
        fix = f"install the vLLM that this version of {PACKAGE} asks for"
        return Finding("hooks", Status.FAIL, "; ".join(problems), fix)
    return Finding("hooks", Status.OK, "vLLM has every point that the plugin uses")
