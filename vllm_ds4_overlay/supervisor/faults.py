"""Tells a dead service from a busy one. It is pure: its only state is when each condition began."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from vllm_ds4_overlay.supervisor.messages import Answer, ProcessState, Stage, View
from vllm_ds4_overlay.supervisor.policy import Policy

Memory = Mapping[Hashable, tuple[Hashable, float]]
REQUESTED = "requested"  # by `vllm-ds4 restart`, which is no failure
RESTART_CAUSES = (
    *("exit", "lost", "transport", "frozen", "stuck", "closed", "probes", "start", REQUESTED),
)


@dataclass(frozen=True)
class Fault:
    kind: str
    reason: str


class _Clocks:
    """Times how long conditions hold. One that is not asked about in a call starts again."""

    def __init__(self, earlier: Memory, now: float) -> None:
        self._earlier, self._now = earlier, now
        self.memory: dict[Hashable, tuple[Hashable, float]] = {}

    def held(self, key: Hashable, value: Hashable = ()) -> float:
        """Seconds for which `key` has had this value."""
        old, since = self._earlier.get(key, (value, self._now))
        self.memory[key] = (value, since if old == value else self._now)
        return self._now - self.memory[key][1]


def find_fault(
    memory: Memory, view: View, ready: bool, now: float, policy: Policy
) -> tuple[Memory, Fault | None]:
    """Returns the clocks and the most telling fault. `ready`: the API has answered in this run."""
    clocks = _Clocks(memory, now)
    rules = (_nodes, _processes, _lag, _steps, _probes) if ready else (_nodes, _processes, _start)
    faults = [fault for rule in rules for fault in rule(clocks, view, ready, policy)]
    return clocks.memory, faults[0] if faults else None


def _nodes(clocks: _Clocks, view: View, ready: bool, policy: Policy) -> Iterator[Fault]:
    for n, node in enumerate(view.nodes):
        if node.report.stage in (Stage.ENDED, Stage.CLOSED):
            yield Fault("exit", f"{node.name}: {node.report.detail}")
        elif (silence := clocks.held(("node", n), node.reports)) >= policy.stall_timeout:
            yield Fault("lost", f"{node.name} has not reported for {silence:.0f} s")


def _processes(clocks: _Clocks, view: View, ready: bool, policy: Policy) -> Iterator[Fault]:
    # In start-up, vLLM's own exit says more than that of a rank.
    if ready and (gone := [f"{p.name} (pid {p.pid})" for p in view.processes if p.exited]):
        yield Fault("exit", f"{' and '.join(gone)} exited")
    for process in view.processes:
        if ready and process.failure:
            yield Fault("transport", process.failure)
        elif process.silent and not process.exited and (ready or process.stopped):
            # A compiler can hold the interpreter's lock, or wait for another rank's compiler.
            excuse = () if process.stopped else _effort(view)
            quiet = clocks.held(("silent", process.name), excuse)
            lasted = clocks.held(("unheard", process.name))
            if quiet >= policy.stall_timeout or lasted >= policy.busy_timeout:
                yield Fault("frozen", _frozen(process))


def _frozen(process: ProcessState) -> str:
    return f"{process.name} (pid {process.pid}) is frozen"


def _effort(view: View) -> int:
    return view.total("effort") + sum(process.moves for process in view.processes)


def _replicas(view: View) -> Iterator[tuple[int, list[ProcessState], list[ProcessState]]]:
    """Each replica's number, processes and ranks."""
    for replica in sorted({process.replica for process in view.processes}):
        processes = [process for process in view.processes if process.replica == replica]
        yield replica, processes, [process for process in processes if process.rank is not None]


def _lag(clocks: _Clocks, view: View, ready: bool, policy: Policy) -> Iterator[Fault]:
    for _, _, ranks in _replicas(view):
        for rank in ranks:
            # A silent rank's counts are stale: it may have begun since.
            behind = rank.begun < max(other.begun for other in ranks)
            absent = behind and not rank.in_step and not rank.silent
            if absent and clocks.held(("lag", rank.name), rank.begun) >= policy.stall_timeout:
                yield Fault(
                    "stuck",
                    f"{rank.name} (pid {rank.pid}) never began step {rank.begun + 1}, "
                    "which other ranks did",
                )


def _steps(clocks: _Clocks, view: View, ready: bool, policy: Policy) -> Iterator[Fault]:
    num_ranks = sum(process.rank is not None for process in view.processes)
    for replica, processes, ranks in _replicas(view):
        if not any(process.in_step for process in processes):
            continue
        counts = tuple((process.begun, process.finished) for process in processes)
        # Replicas share their experts: one in a dummy step waits for another's prefill.
        on_gpu = policy.seconds_per_token * max(process.tokens for process in view.processes)
        lasted = clocks.held(("step", replica), counts)
        quiet = clocks.held(("quiet", replica), (counts, _effort(view)))
        # A rank that we cannot see may be compiling while the others wait for it.
        if num_ranks >= processes[0].world_size and quiet >= policy.stall_timeout + on_gpu:
            yield Fault("stuck", f"a step has stood still for {quiet:.0f} s: {_suspect(ranks)}")
        elif lasted >= policy.busy_timeout + on_gpu:
            yield Fault("stuck", f"a step has lasted {lasted:.0f} s: {_suspect(ranks)}")


def _suspect(ranks: list[ProcessState]) -> str:
    if silent := [_frozen(rank) for rank in ranks if rank.silent]:
        return ", ".join(silent)
    if not (inside := [rank for rank in ranks if rank.in_step]):
        return "the engine waits, and no rank is in a call; a GPU may be hung"
    # Healthy ranks all reach the same collective and wait there.
    locations = Counter(rank.location for rank in inside)
    alone = [rank for rank in inside if locations[rank.location] == 1]
    suspects = alone if len(alone) == 1 else inside
    return ", ".join(f"{rank.name} is at {rank.location or 'an unknown line'}" for rank in suspects)


def _probes(clocks: _Clocks, view: View, ready: bool, policy: Policy) -> Iterator[Fault]:
    probe = view.probe
    if probe.answer is Answer.OK:
        return
    failing = clocks.held("failing")
    if probe.answer is Answer.CLOSED:
        kind, due = "closed", clocks.held("closed") >= policy.closed_timeout
    else:
        # A saturated server is slow to answer, or sheds load. Its steps or its CPU time show it.
        steps = sum(process.finished + process.moves for process in view.processes)
        load = view.total("api_load") if probe.answer is Answer.TIMEOUT else None
        kind, due = "probes", clocks.held("idle", (steps, load)) >= policy.stall_timeout
    if probe.failures >= policy.failed_probes and (due or failing >= policy.busy_timeout):
        yield Fault(kind, f"{probe.failures} probes in a row failed: {probe.detail}")


def _start(clocks: _Clocks, view: View, ready: bool, policy: Policy) -> Iterator[Fault]:
    progress = (view.total("advance"), sum(node.new_lines for node in view.nodes))
    stalled = clocks.held("progress", progress)
    quiet = clocks.held("life", (progress, view.total("load")))
    if quiet >= policy.start_timeout:
        yield Fault("start", f"start-up has shown no sign of life for {quiet:.0f} s")
    elif stalled >= max(policy.busy_timeout, policy.start_timeout):
        yield Fault("start", f"start-up has used the CPU but made no progress for {stalled:.0f} s")
