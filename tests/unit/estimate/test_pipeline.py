from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.estimate.fit import ERROR_BYTES, Budget, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices
from vllm_ds4_overlay.estimate.pipeline import Pipeline
from vllm_ds4_overlay.models import RELEASES, read_model
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731

MODEL = read_model(RELEASES[FLASH_0731])


def every_partition(layers, stages, last_holds):
    for cuts in combinations(range(1, layers - last_holds + 1), stages - 1):
        yield tuple(stop - start for start, stop in pairwise((0, *cuts, layers)))


@given(st.data())
def test_no_partition_leaves_the_tightest_stage_more_room(data):
    sizes = data.draw(st.lists(st.integers(0, 30), min_size=1, max_size=10))
    last_holds = data.draw(st.integers(1, len(sizes)))
    stages = data.draw(st.integers(1, len(sizes) - last_holds + 1))
    cards = data.draw(st.lists(st.integers(0, 100), min_size=stages, max_size=stages))
    pipeline = Pipeline(len(sizes), stages, last_holds)

    def room(stage, layers):
        return cards[stage] - sum(sizes[layer] for layer in layers)

    def rooms(counts):  # on a tie of the tightest, the next decides
        return sorted(room(*stage) for stage in enumerate(pipeline.ranges(counts)))

    brute_force = max(map(rooms, every_partition(len(sizes), stages, last_holds)))
    assert rooms(pipeline.best(room)) == brute_force


def test_of_two_splits_that_are_as_tight_the_one_with_more_even_slack_wins():
    sizes, cards = (1, 1, 2, 1), (3, 3, 4)
    found = Pipeline(4, 3).best(lambda n, layers: cards[n] - sum(sizes[at] for at in layers))
    assert found == (1, 1, 2)  # rooms of [1, 2, 2], where (2, 1, 1) leaves [1, 1, 3]


@pytest.mark.parametrize(
    ("tp", "pp", "gibibytes"),
    [
        (1, 2, (96, 96)),
        (1, 3, (96, 24, 48)),
        (2, 2, (48, 48, 32, 32)),  # where the workspaces would move a layer, for 610 MiB
        (3, 2, (24, 96, 32, 48, 48, 96)),
    ],
)
def test_the_real_model_is_split_as_brute_force_would_split_it(tp, pp, gibibytes):
    cards = tuple(size * GIB for size in gibibytes)

    def tightest(partition, reserve=0):
        found = estimate(
            MODEL,
            ShardingChoices(tp, pp),
            Budget(cards, 0.9, 2048, 8192, reserve=reserve, partition=partition),
        )
        assert found.stages[-1].start <= 40
        return min(gpu.room_bytes for gpu in found.gpus)

    assert tightest(None) == max(map(tightest, every_partition(43, pp, 3)))
    # The split does not weigh workspaces, which may cost a little more than the estimate's error.
    best = max(tightest(partition, None) for partition in every_partition(43, pp, 3))
    assert best - tightest(None, None) < 1.5 * ERROR_BYTES


def test_dsparks_layers_stay_on_the_last_stage_however_small_its_card():
    def last_stage(drafting):
        budget = Budget((200 * GIB, 8 * GIB))
        return estimate(MODEL, ShardingChoices(1, 2, drafting), budget).stages[-1]

    assert (last_stage(True), last_stage(False)) == (range(40, 43), range(42, 43))
    with pytest.raises(BadInputError, match="1 to 41 pipeline stages"):
        estimate(MODEL, ShardingChoices(1, 42), Budget())
