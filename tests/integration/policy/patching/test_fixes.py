"""Each fault shows on vLLM as released, and is gone from a patched scratch copy."""

import re
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import variants
from tests.support.builds import engine_config
from tests.support.patching.expert_kernels import WRAPPERS, misplaced_ranks
from tests.support.patching.scratch import importable
from tests.support.rejoin import assert_rejoins, loaded_shards
from tests.support.zygote import RankError, Zygote
from vllm_ds4_overlay.policy.patching.diffs import bundled_diffs
from vllm_ds4_overlay.policy.patching.editing import bring_to
from vllm_ds4_overlay.policy.patching.status import PatchState, find_vllm, is_applied

SPLITS = [(256, 3), (256, 5), (256, 7), (160, 6), (256, 4), (384, 3)]  # experts, ranks


@pytest.fixture
def released(zygote):
    if is_applied("uneven-expert-offset"):
        pytest.skip("the installed vLLM is patched; run `vllm-ds4 patches revert`")
    return zygote


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    vllm = importable(tmp_path_factory.mktemp("site-packages") / "vllm")
    bring_to(PatchState.APPLIED, bundled_diffs(), vllm)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(vllm.parent)  # a spawned process starts from our sys.path
            zygote = stack.enter_context(Zygote())
            assert zygote.run(find_vllm) == vllm
        yield zygote


def test_flashinfer_kernels_run_the_experts_that_were_loaded(released, patched):
    wrong = {(n, ranks): list(range(n % ranks or ranks, ranks)) for n, ranks in SPLITS}
    assert wrong[256, 3] == [1, 2]
    assert released.run(lambda: misplaced_ranks(SPLITS)) == dict.fromkeys(WRAPPERS, wrong)
    right = {split: [] for split in SPLITS}
    assert patched.run(lambda: misplaced_ranks(SPLITS)) == dict.fromkeys(WRAPPERS, right)


def test_the_plugin_takes_an_uneven_split_on_flashinfer_only_once_patched(
    released, patched, checkpoint
):
    folder = checkpoint()

    def ranks():
        flags = {"enable_expert_parallel": True, "moe_backend": "flashinfer_cutlass"}
        return engine_config(folder, 3, **flags).parallel_config.world_size

    with pytest.raises(RankError, match=r"wrong experts.*uneven-expert-offset"):
        released.run(ranks)
    assert patched.run(ranks) == 3


def test_the_cutlass_kernel_still_starts_at_rank_times_local_count_and_skips_other_ids():
    """The stand-in above, and the diff, rely on this."""
    package = Path(find_spec("flashinfer").origin).parent
    path = package / "data/csrc/fused_moe/cutlass_backend/cutlass_fused_moe_kernels.cuh"
    source = path.read_text()
    starts = re.findall(r"int (?:const )?start_expert(?:_id)? = (.*);", source)
    assert {start.lower().replace("_", "") for start in starts} == {
        "numexpertspernode * parallelismconfig.eprank",
        "mnumexpertspernode * mparallelismconfig.eprank",
    }
    assert "is_valid_expert = expert >= start_expert && expert < end_expert;" in source


@pytest.mark.parametrize(
    "config", [pytest.param({}, marks=pytest.mark.thorough), variants.NVFP4], ids=["mxfp4", "nvfp4"]
)
def test_the_plugin_loads_tp3_with_every_diff_applied(patched, checkpoint, config):
    folder = checkpoint(**config)
    assert_rejoins(folder, loaded_shards(patched, folder, 3, "mtp"))


def test_every_hook_finds_its_target_with_every_diff_applied(patched):
    def problems():
        from vllm_ds4_overlay.plugin.inventory import all_problems

        return all_problems()

    assert patched.run(problems) == []
