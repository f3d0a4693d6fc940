"""V4.1's real config on the null GPU. With cold caches, each takes minutes."""

import pytest

from tests.support.rehearsal.commands import rehearse

pytestmark = pytest.mark.thorough
LAUNCHES = [("3x-h200-v41", "h200"), ("4x-rtxpro6000-v41", "rtxpro6000")]


@pytest.mark.parametrize("tp", range(3, 9))
@pytest.mark.parametrize(("profile", "gpu"), LAUNCHES)
def test_each_size_starts(profile, gpu, tp):
    keys = ["GPUS=", "CARD_MEMORY=", "MAX_NUM_SEQS=1", "GRAPH=6", f"TP={tp}"]
    report = rehearse(profile, *keys, gpu=gpu, layers=5)
    assert (report["error"], report["unknown_calls"]) == (None, [])
