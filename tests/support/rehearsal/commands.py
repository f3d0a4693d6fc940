import json

from tests.support.launch.commands import run
from vllm_ds4_overlay.hardware.cards import CARDS
from vllm_ds4_overlay.launch.command import read_deployment
from vllm_ds4_overlay.launch.memory import estimate_of
from vllm_ds4_overlay.launch.profile import load_profile

CARD_OF_PROFILE = {
    "2x-rtxpro6000-dspark-1m": "rtxpro6000",
    "2x-spark": "spark",
    "3x-rtxpro6000": "rtxpro6000",
    "3x-rtxpro6000-dspark": "rtxpro6000",
    "3x-spark-ring": "spark",
    "3x-a100": "a100",
    "5x-48gb": "a6000",
    "6x-32gb": "rtx5090",
    "7x-32gb": "rtx5090",
    "8x-24gb": "rtx3090",
    "8x-24gb-pp2": "rtx4090",
    "3x-h200-v41": "h200",
    "4x-rtxpro6000-v41": "rtxpro6000",
    "5x-80gb-v41": "h100",
}


def rehearse(profile, *words, gpu="rtxpro6000", layers=4, **env):
    """The command's JSON report."""
    cut = ["--layers", layers] if layers else []
    done = run("rehearse", profile, "--gpu", gpu, "--json", *cut, *words, **env)
    print(done.stderr, done.stdout)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["starts"] else 1)
    return report


def planned(profile, *keys, gpu):
    card = CARDS[gpu]
    return estimate_of(
        read_deployment(load_profile(profile, keys)), (card.memory_bytes,), card.capability
    )


def smallest_decode(report):
    return min((s for s in report["steps"] if s["kind"] == "decode"), key=lambda s: s["tokens"])
