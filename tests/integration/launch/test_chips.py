"""What a chip cannot run is refused by the start, and vLLM's own kernels say the same."""

from functools import partial
from unittest import mock

import pytest

from tests.support.builds import engine_config
from tests.support.launch.commands import nvcc
from tests.support.launch.worker import start_worker
from tests.support.zygote import RankError
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import check_runs_on
from vllm_ds4_overlay.hardware.cards import CARDS


@pytest.mark.parametrize(
    ("chips", "more", "said"),
    [
        ([(8, 6), (8, 9)], {}, None),
        ([(8, 9), (8, 6)], {}, "Put the oldest, GPU 1, first"),
        ([(12, 0), (8, 6)], {}, r"GPU 0 \(Card, compute 12.0\) and GPU 1 .* unlike chips"),
        ([(8, 6), (12, 0), (8, 6)], {"device_ids": [0, 2]}, None),
        ([(8, 9), (8, 6)], {"by_nvml": [(8, 6), (8, 9)]}, "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ],
)
def test_a_worker_meets_no_other_on_a_chip_that_is_unlike_the_first(
    zygote, checkpoint, tmp_path, chips, more, said
):
    start = partial(start_worker, checkpoint(), chips, 1, **more)
    if said is None:
        assert zygote.run(start, {"PATH": nvcc(tmp_path, "13.0")})
    else:
        with pytest.raises(RankError, match=said):
            zygote.run(start)


def test_the_start_refuses_the_indexers_cache_before_any_weight_loads(zygote, checkpoint):
    def configure(folder):
        from vllm.config import AttentionConfig

        engine_config(folder, 2, attention_config=AttentionConfig(indexer_kv_dtype="mxfp4"))

    with pytest.raises(RankError, match=r"no indexer_kv_dtype mxfp4 on compute 12\.0"):
        zygote.run(partial(configure, checkpoint()))


def test_the_chips_of_each_moe_backend_are_those_that_vllms_kernels_accept(zygote):
    chips = sorted({card.capability for card in CARDS.values()})
    backends = ("deep_gemm", "flashinfer_trtllm", "flashinfer_cutlass", "triton", "marlin")
    pairs = [(chip, backend) for chip in chips for backend in backends]

    def vllms_answer(chip, backend):
        import sys

        from vllm.model_executor.layers.fused_moe.oracle import mxfp4
        from vllm.platforms import current_platform
        from vllm.platforms.interface import DeviceCapability

        variants = mxfp4.map_mxfp4_backend(backend)
        kernels = [kernel for one in variants for kernel in mxfp4.backend_to_kernel_cls(one)]
        module = vars(sys.modules[kernels[0].__module__])
        installed = {
            name: lambda: True
            for name in module
            if name.startswith("has_") or name == "is_deep_gemm_supported"
        }
        host = {
            "is_cuda": lambda _: True,
            "get_device_capability": classmethod(lambda *_, **__: DeviceCapability(*chip)),
        }
        with (
            mock.patch.dict(module, installed),
            mock.patch.multiple(type(current_platform), **host),
        ):
            return any(kernel._supports_current_device() for kernel in kernels)

    def our_answer(chip, backend):
        try:
            check_runs_on(chip, backend, mxfp4=True)
        except BadInputError:
            return False
        return True

    theirs = zygote.run(lambda: {pair: vllms_answer(*pair) for pair in pairs})
    assert {pair: our_answer(*pair) for pair in pairs} == theirs
