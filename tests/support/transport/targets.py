"""The speed targets. No pytest here: scripts/gpu-checks runs this."""

from vllm_ds4_overlay.base.units import KIB, format_bytes

SIZES = [8 * KIB << shift for shift in range(6)]
# The least speed-up, by baseline and ranks.
TARGETS = {"NCCL": {3: 3, 5: 3, 7: 3}, "FlashInfer": {2: 1, 4: 1, 8: 1}}


def verdicts(runs, baseline):
    """For each target, a word and how many times faster our best route was at each size."""
    for ranks, least in TARGETS[baseline].items():
        run = next((run for run in runs if run["ranks"] == ranks), {"sizes": [], "notes": []})
        ratios = {
            row["bytes"]: times[baseline] / min(ours)
            for row in run["sizes"]
            if row["bytes"] in SIZES and baseline in (times := row["microseconds"])
            if (ours := [time for name, time in times.items() if name.endswith("-shot")])
        }
        verdict = "not run"
        if len(ratios) == len(SIZES):
            verdict = "met" if min(ratios.values()) >= least else "missed"
        details = [f"{ratio:.2f} at {format_bytes(size)}" for size, ratio in ratios.items()]
        details += [note for note in run["notes"] if note.startswith(f"no {baseline}:")]
        target = f"{least}x {baseline} on {ranks} ranks"
        yield verdict, f"{target}: {', '.join(details) or 'no timings'}"
