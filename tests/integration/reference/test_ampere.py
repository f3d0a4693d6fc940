"""Our Triton kernel for Ampere in the interpreter, and the self-test that guards the whole path."""

import pytest
import torch

from tests.support.builds import build, engine_config, joined
from tests.support.zygote import RankError

PATH = "vllm_ds4_overlay.plugin.deepseek_v4.ampere"
EVERY_BF16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()


def encoded(encoder):
    import pkgutil

    from vllm.triton_utils import tl, triton

    encode = pkgutil.resolve_name(f"{PATH}.compress:{encoder}")

    def kernel(values, codes, encode: tl.constexpr):
        at = tl.arange(0, 2**16)
        tl.store(codes + at, encode(tl.load(values + at)))

    kernel.__globals__["tl"] = tl  # The interpreter looks for it there.
    codes = torch.zeros(2**16, dtype=torch.uint8)
    triton.jit(kernel)[(1,)](EVERY_BF16, codes, encode)
    return codes


def test_the_fp8_encoder_equals_torchs_cast_on_every_bf16_value(zygote):
    expected = EVERY_BF16.clamp(-448, 448).to(torch.float8_e4m3fn)  # A GPU's cast saturates.
    found = zygote.run(lambda: encoded("encode_e4m3")).view(torch.float8_e4m3fn)
    numbers = ~EVERY_BF16.isnan()
    assert torch.equal(found.view(torch.uint8)[numbers], expected.view(torch.uint8)[numbers])
    assert found.float()[~numbers].isnan().all()


def test_the_fp4_encoder_equals_a_cast_on_every_bf16_number(zygote):
    from ml_dtypes import float4_e2m1fn  # torch has no cast to FP4

    numbers = ~EVERY_BF16.isnan()
    expected = EVERY_BF16[numbers].numpy().astype(float4_e2m1fn).view("uint8")
    assert zygote.run(lambda: encoded("encode_e2m1"))[numbers].tolist() == expected.tolist()


def without_the_last_key(kernel):
    return lambda q, cache, slots, counts, *rest, v4_records: kernel(
        q, cache, slots, (counts - 1).clamp(min=1), *rest, v4_records=v4_records
    )


def turned_one_step_further(kernel):
    return lambda *a: kernel(*a[:7], a[7].roll(-1, 0), *a[8:])


def with_one_key_twice(kernel):
    def faulty(logits, counts, out):
        kernel(logits, counts, out)
        out[0, 0] = out[0, 1]

    return faulty


def crashing(_kernel):
    return lambda *_, **__: 1 / 0


@pytest.mark.parametrize(
    ("kernel", "fault", "message"),
    [
        ("sparse_mla", without_the_last_key, "gives wrong numbers"),
        ("compress", turned_one_step_further, "gives wrong numbers"),
        ("decode_topk", with_one_key_twice, "gives wrong numbers"),
        ("mqa_logits", crashing, "failed its self-test: division by zero"),
    ],
)
def test_a_wrong_kernel_stops_the_start_by_name(zygote, checkpoint, kernel, fault, message):
    folder = checkpoint()

    def on_rank(rank):
        import importlib

        from vllm_ds4_overlay.lab.sim import ampere

        ampere.install()
        self_test = importlib.import_module(f"{PATH}.self_test")
        self_test.CASES = [c for c in self_test.CASES if c.kernel.endswith(f":{kernel}")]
        module = importlib.import_module(self_test.CASES[0].kernel.partition(":")[0])
        setattr(module, kernel, fault(getattr(module, kernel)))
        with joined(rank, engine_config(folder, 1)) as config:
            build(config)

    with pytest.raises(RankError, match=rf"Ds4Error.*the kernel \S+:{kernel} {message}"):
        zygote.on_ranks(1, on_rank, {"DS4_SIM": "sm86"})
