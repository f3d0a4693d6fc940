import pytest

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import find_backend
from vllm_ds4_overlay.sharding.plan import Layout, choose_layout


def choose(requested, *names, autotune=True):
    layout = choose_layout(requested, [find_backend(name) for name in names], autotune=autotune)
    return str(layout), layout.alignment


@pytest.mark.parametrize(
    ("backend", "auto", "alignment"),
    [
        ("DEEPGEMM_MXFP4", "rotated", 128),
        ("HUMMING", "rotated", 128),
        ("MARLIN", "rotated", 128),
        ("TRITON_UNFUSED", "rotated", 64),
        ("B12X_MXFP4_BF16", "rotated", 128),
        ("B12X_MXFP4_MXFP8", "rotated", 128),
        ("FLASHINFER_TRTLLM_MXFP4_MXFP8", "padded", 128),
        ("FLASHINFER_CUTLASS_MXFP4_BF16", "padded", 128),
        ("A_BACKEND_OF_NEXT_YEAR", "padded", 128),
    ],
)
def test_each_backends_layout_and_alignment(backend, auto, alignment):
    assert choose(Layout.AUTO, backend)[0] == auto
    assert choose(Layout.PADDED, backend) == ("padded", alignment)


def test_rotation_is_refused_while_flashinfer_tunes_in_lockstep():
    with pytest.raises(BadInputError, match=r"TRT-LLM.*--no-enable-flashinfer-autotune"):
        choose(Layout.ROTATED, "MARLIN", "FLASHINFER_TRTLLM")
    assert choose(Layout.ROTATED, "FLASHINFER_TRTLLM", autotune=False) == ("rotated", 128)


def test_unlike_backends_get_a_layout_that_suits_all():
    assert choose(Layout.AUTO, "HUMMING", "FLASHINFER_TRTLLM") == ("padded", 128)
    assert choose(Layout.PADDED, "TRITON", "HUMMING") == ("padded", 128)
