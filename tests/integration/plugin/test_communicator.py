"""What a worker's communicators and compiler passes get, with and without our all-reduce."""

from types import SimpleNamespace

import pytest

from tests.support.builds import engine_config, joined
from vllm_ds4_overlay.transport import AllReduceError


@pytest.mark.parametrize(("p2p", "fused"), [("", True), ("0", False)])
def test_the_all_reduce_is_fused_into_the_norm_only_with_p2p(zygote, checkpoint, p2p, fused):
    folder = checkpoint()

    def on_rank(rank):
        config = engine_config(folder, 2)
        config.compilation_config.pass_config.fuse_allreduce_rms = True
        with joined(rank, config):
            return config.compilation_config.pass_config.fuse_allreduce_rms

    assert zygote.on_ranks(2, on_rank, {"DS4_ALLREDUCE_P2P": p2p}) == [fused] * 2


def test_no_output_leaves_a_step_in_which_the_all_reduce_failed(zygote, checkpoint):
    folder = checkpoint()

    def on_rank(rank):
        from vllm.distributed import get_tp_group
        from vllm.v1.worker.gpu.async_utils import AsyncPoolingOutput

        def fail():
            raise AllReduceError("rank 1 never came")

        with joined(rank, engine_config(folder, 2)):
            transport = get_tp_group().device_communicator.transport
        output = AsyncPoolingOutput.__new__(AsyncPoolingOutput)
        output.pooler_output_cpu, output.model_runner_output = [1], SimpleNamespace()
        output.copy_event = SimpleNamespace(synchronize=lambda: None)
        assert output.get_output().pooler_output == [1]
        # The fault shows only once the step's kernels have run.
        output.copy_event.synchronize = lambda: setattr(transport, "check", fail)
        with pytest.raises(AllReduceError, match="rank 1 never came"):
            output.get_output()

    zygote.on_ranks(2, on_rank, {"DS4_ALLREDUCE": "on"})


def test_only_the_tensor_parallel_group_gets_our_all_reduce_and_the_others_still_sum(
    zygote, checkpoint
):
    folder = checkpoint()

    def on_rank(rank):
        import torch
        from vllm.distributed import get_ep_group, get_tp_group

        with joined(rank, engine_config(folder, 2)):
            groups = [group.device_communicator for group in (get_tp_group(), get_ep_group())]
        return [(bool(g.transport), g.all_reduce(torch.ones(8)).tolist()) for g in groups]

    found = zygote.on_ranks(2, on_rank, {"DS4_ALLREDUCE": "on"})
    assert found == [[(True, [2] * 8), (False, [2] * 8)]] * 2
