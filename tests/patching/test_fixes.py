"""Each fault shows on a scratch copy of vLLM as released, and is gone from a patched one."""

import re
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy
import pytest

from tests.patching.expert_kernels import WRAPPERS, misplaced_ranks
from tests.patching.scratch import importable
from tests.support import variants
from tests.support.builds import build, engine_config, joined, load
from tests.support.rejoin import assert_rejoins, loaded_shards
from tests.support.zygote import RankError, Zygote
from vllm_ds4_overlay.patching.diffs import bundled_diffs
from vllm_ds4_overlay.patching.editing import bring_to
from vllm_ds4_overlay.patching.status import State, find_vllm

WITHOUT_PLUGIN = {"VLLM_PLUGINS": "ds4_sim"}
SPLITS = [(256, 3), (256, 5), (256, 7), (160, 6), (256, 4), (384, 3)]  # experts, ranks


def _zygote_on(state, tmp_path_factory):
    vllm = importable(tmp_path_factory.mktemp("site-packages") / "vllm")
    bring_to(state, bundled_diffs(), vllm)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(vllm.parent)  # a spawned process starts from our sys.path
            zygote = stack.enter_context(Zygote())
            assert zygote.run(find_vllm) == vllm
        yield zygote


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    yield from _zygote_on(State.NOT_APPLIED, tmp_path_factory)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    yield from _zygote_on(State.APPLIED, tmp_path_factory)


def warm_up_sums(zygote):
    """vLLM's class on two ranks. gloo stands in for its compiled kernel."""

    def on_rank(rank):
        import torch
        from vllm.distributed.device_communicators import custom_all_reduce as module

        def kernel(handle, tensor, out, staging, staging_bytes):
            assert staging, "a tensor from outside a graph is not registered with the peers"
            torch.distributed.all_reduce(out.copy_(tensor))

        torch.distributed.init_process_group("gloo", rank.rendezvous, None, 2, rank.number)
        module.custom_ar, module.ops.all_reduce = False, kernel  # so the constructor ends early
        reducer = module.CustomAllreduce(torch.distributed.group.WORLD, "cpu")
        vars(reducer).update(disabled=False, world_size=2, rank=rank.number, max_size=1024)
        vars(reducer).update(buffer_ptrs=[1, 2], register_graph_buffers=lambda: None)
        with reducer.capture():
            return reducer.custom_all_reduce(torch.arange(4.0) + 10 * rank.number).tolist()

    return zygote.on_ranks(2, on_rank)


def test_custom_all_reduce_gives_the_sum_in_graph_warm_up(released, patched):
    assert numpy.isnan(warm_up_sums(released)).all()  # the simulator's unwritten memory
    assert warm_up_sums(patched) == [[10, 12, 14, 16]] * 2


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


def test_the_expert_loader_does_not_drop_a_remainder(released, patched, checkpoint):
    folder = checkpoint(moe_intermediate_size=2080)  # 65 scales in a row of w2

    def scales_loaded(rank):
        with joined(rank, engine_config(folder, 2)) as config:
            layer = load(config, build(config)).model.layers[0]
        return int(layer.ffn.experts.routed_experts.w2_weight_scale[0, 0].count_nonzero())

    assert released.on_ranks(2, scales_loaded, WITHOUT_PLUGIN) == [32, 32]
    with pytest.raises(RankError, match=r"layers\.\d\.ffn.*\(256, 65\) evenly over 2 ranks"):
        patched.on_ranks(2, scales_loaded, WITHOUT_PLUGIN)


def test_the_patched_loader_still_loads_what_divides(patched, checkpoint):
    assert_rejoins(checkpoint(), loaded_shards(patched, checkpoint(), 2, env=WITHOUT_PLUGIN))


@pytest.mark.parametrize("config", [{}, variants.NVFP4], ids=["mxfp4", "nvfp4"])
def test_the_plugin_loads_tp3_with_every_diff_applied(patched, checkpoint, config):
    folder = checkpoint(**config)
    assert_rejoins(folder, loaded_shards(patched, folder, 3, "mtp"))


def test_every_hook_finds_its_target_with_every_diff_applied(patched):
    def problems():
        from vllm_ds4_overlay.plugin.inventory import all_problems

        return all_problems()

    assert patched.run(problems) == []


def parsed_contents(zygote, folder):
    """What vLLM's parser gives as the content of one reply: whole, and streamed."""
    text = "x</think>alpha <think> omega"

    def parse():
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.parser.deepseek_v4 import DeepSeekV4Parser
        from vllm.tokenizers.deepseek_v4 import DeepseekV4Tokenizer

        tokenizer = DeepseekV4Tokenizer.from_pretrained(str(folder))
        request = ChatCompletionRequest(messages=[{"role": "user", "content": "?"}])
        parser, ids = DeepSeekV4Parser(tokenizer), tokenizer.encode(text, add_special_tokens=False)
        deltas = [
            parser.parse_delta(tokenizer.decode([token]), [token], request, finished=n == len(ids))
            for n, token in enumerate(ids, 1)
        ]
        whole = DeepSeekV4Parser(tokenizer).extract_reasoning(text, request)[1]
        return whole, "".join(delta.content or "" for delta in deltas if delta)

    return zygote.run(parse)


def test_a_literal_think_stays_in_the_answer(released, patched, checkpoint):
    assert parsed_contents(released, checkpoint()) == ("alpha ",) * 2
    assert parsed_contents(patched, checkpoint()) == ("alpha <think> omega",) * 2
