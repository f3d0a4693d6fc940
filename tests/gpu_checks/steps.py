"""Every check that needs a GPU, in the order in which to start them.

What a step needs is an estimate, and has not been measured on a GPU.
"""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tests.gpu_checks.runner import (
    NOT_RUN,
    PASSED,
    WHOLE_MACHINE,
    Result,
    Room,
    Step,
    by_exit_status,
)
from tests.support.transport import targets
from vllm_ds4_overlay.base.variables import Variable

SPEED = ("soak-3-streams", "targets-*")
SHARED = "GPU_CHECKS_SHARED"  # names a folder for what the tests of one call make only once
_PYTHON = (sys.executable, "-m")
_TRANSPORT = (*_PYTHON, "vllm_ds4_overlay.transport")
_SCENARIO = (*_PYTHON, "tests.support.transport.scenarios")
_PYTEST = (*_PYTHON, "pytest", "-m", "gpu", "-p", "no:cacheprovider")
_EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_HUNG_S = 400


def all_steps(gpus: int, tests: dict[str, dict] | None, folder: Path) -> list[Step]:
    """The first servers compile for minutes beside the all-reduce's checks, and the later ones find
    most of their kernels in the caches. The timings come last, each with the machine to itself.
    """
    no_vllm = "" if find_spec("vllm") else "vLLM is not installed"
    first, later = [], [Step("demo", ("vllm-ds4", "demo", "--real"), _server(4))]
    if tests is None:  # This fails again, and so logs the cause.
        first.append(Step("tests", (*_PYTEST, "--collect-only"), judge=_of_pytest))
    for test, marker in (tests or {}).items():
        name = re.sub(r"[\W_]+", "-", test.partition("::")[2]).strip("-").lower()
        step = Step(name, (*_PYTEST, "-srs", test), _server(marker["ranks"]), judge=_of_pytest)
        (first if marker.get("first") else later).append(step)
    first, later = ([replace(step, lacks=no_vllm) for step in part] for part in (first, later))
    return [*first, *_all_reduce_checks(gpus), *later, *_timings(gpus, folder)]


def _server(ranks: int) -> Room:
    """Ranks often wait for each other. A test also holds vLLM's front end and the oracle."""
    return Room(cores=(ranks + 1) // 2 + (ranks > 1), gpu_gib=3 * ranks, host_gib=3 * ranks + 8)


def _all_reduce_checks(gpus: int) -> list[Step]:
    def check(name, command, processes=1, env=None, **options):
        # The self-test's usual deadline is for a machine that does nothing else.
        env = {Variable.ALLREDUCE_SELFTEST_TIMEOUT: "120", **(env or {})}
        needs = Room(min(processes, 2), gpu_gib=2 * min(processes, 3), host_gib=2 * processes)
        return Step(name, command, needs, env, _HUNG_S, **{"judge": _of_placements, **options})

    # Processes on one GPU wait for a time slice at every call.
    on, ranks, rounds = ("gpus", gpus, "16") if gpus > 1 else ("one-gpu", 3, "1")
    soak, among_cpus = (*_TRANSPORT, "soak", "--on"), (*_SCENARIO, "among-cpus", "one-gpu", "3")
    one_channel = {Variable.ALLREDUCE_SINGLE_CHANNEL: "1", **_EXPANDABLE}
    # The CUDA runtime probes with calls that are meant to fail, and we check our own.
    sanitizer = ("--report-api-errors", "no", "--error-exitcode", "1", "--target-processes", "all")
    sanitizer += ("--kernel-name", "kns=ds4_all_reduce", *among_cpus)
    build = "from flashinfer.comm import pcie_ipc_ar; pcie_ipc_ar.get_pcie_ipc_comm_module()"
    return [
        check("among-cpus", among_cpus, 3),
        # Ranks that are streams spend their time in Python, and so take one core in all.
        *(check(f"soak-{n}-streams", (*soak, "streams", "--ranks", str(n))) for n in range(2, 9)),
        check("soak-one-channel", (*soak, "streams", "--seed", "1"), env=one_channel),
        check("soak-processes", (*soak, on, "--ranks", str(ranks), "--rounds", rounds), ranks),
        *(
            check(name, (*_SCENARIO, name, on, str(ranks)), ranks, _EXPANDABLE)
            for name in ("decode", "killed-peer", "frozen-peer")
        ),
        *(
            check(
                *(f"sanitizer-{tool}", ("compute-sanitizer", "--tool", tool, *sanitizer), 3),
                judge=_of_sanitizer,
            )
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
        # nvcc would otherwise run while a timing holds the whole machine.
        check("targets-flashinfer-build", (sys.executable, "-c", build), judge=_of_other_project),
    ]


def _timings(gpus: int, folder: Path) -> list[Step]:
    def bench(name, options, judge=_of_bench, env=None):
        file = folder / f"{name}.json"
        to_file = ("sh", "-c", 'exec "$@" >"$0"', str(file))
        command = (*to_file, *_TRANSPORT, "bench", "--json", *options.split())
        return Step(name, command, WHOLE_MACHINE, env or {}, _HUNG_S, partial(judge, file))

    def against(baseline):
        ranks = ",".join(map(str, targets.TARGETS[baseline]))
        sizes = ",".join(map(str, targets.SIZES))
        options = f"--on streams --ranks {ranks} --placements push --sizes {sizes}"
        return bench(f"targets-{baseline.lower()}", options, partial(_of_targets, baseline))

    sizes = "--sizes 8KB,48KB,256KB,1MB,3MB --no-rivals"
    on_one = [
        *map(against, targets.TARGETS),
        bench("bench-streams", f"--on streams --ranks 2,3,4,5,7,8 {sizes}"),
        bench("bench-large-nccl", "--on streams --ranks 3,5,7 --sizes 1MB,2MB,3MB", _beside_nccl),
    ]
    if gpus == 1:
        return on_one
    return [
        bench("bench-gpus", f"--on gpus {sizes}"),
        *on_one,
        bench("bench-gpus-baselines", "--on gpus"),
        # Within one GPU, NCCL ignores this switch and so is no baseline for the host placement.
        bench("bench-gpus-no-p2p", "--sizes 8KB,64KB,256KB", env={"NCCL_P2P_DISABLE": "1"}),
    ]


def _not_run_if(pattern: str, output: str) -> Result | None:
    found = re.search(pattern, output, re.MULTILINE)
    return (NOT_RUN, found[0].strip()) if found else None


def _of_placements(status: int, output: str) -> Result:
    skipped = not status and _not_run_if(r"^ *\w+:? +skipped\b.*", output)
    return skipped or by_exit_status(status, output)


def _of_sanitizer(status: int, output: str) -> Result:
    return _not_run_if(r"Device not supported.*", output) or by_exit_status(status, output)


def _of_other_project(status: int, output: str) -> Result:
    verdict, details = by_exit_status(status, output)
    return NOT_RUN if status else verdict, details


def _of_pytest(status: int, output: str) -> Result:
    if status:
        return by_exit_status(status, "\n".join(re.findall(r"(?m)^E +(.*)", output)[:1]) or output)
    if re.search(r"^=+ 1 passed\b", output, re.MULTILINE):
        return PASSED, "; ".join(re.findall(r"(?m)^PASS: (.*)", output))
    return _not_run_if(r"^SKIPPED .*", output) or (NOT_RUN, "pytest passed no test")


def _runs(file: Path) -> list[dict]:
    return json.loads(file.read_bytes())["runs"]


def _of_bench(file: Path, status: int, output: str) -> Result:
    """A placement that fails its self-test is only a note to the benchmark, but the soaks fail."""
    if status:
        return by_exit_status(status, output)
    rows = (row["microseconds"] for run in _runs(file) for row in run["sizes"])
    if all(any(name.endswith("-shot") for name in times) for times in rows):
        return PASSED, f"see {file.name}"
    return NOT_RUN, f"our kernel was not timed at every size; see the notes in {file.name}"


def _beside_nccl(file: Path, status: int, output: str) -> Result:
    notes = "" if status else "\n".join(note for run in _runs(file) for note in run["notes"])
    return _not_run_if(r"^no NCCL: .*", notes) or _of_bench(file, status, output)


def _of_targets(baseline: str, file: Path, status: int, output: str) -> Result:
    """A target that is missed has been measured, and so is no failure."""
    if status:
        return by_exit_status(status, output)
    verdicts = list(targets.verdicts(_runs(file), baseline))
    details = "".join(f"\n{'':8} {verdict:8} {figures}" for verdict, figures in verdicts)
    return NOT_RUN if NOT_RUN in dict(verdicts) else PASSED, f"see {file.name}{details}"
