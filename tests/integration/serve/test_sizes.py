"""Real `vllm serve` at each size, layout, chip and kind of checkpoint, against transformers.

By default, TP5 padded runs in test_failures.py, TP6 and b12x A16 in test_split_indexer.py, and
spawned workers in the demo's tests.
"""

import pytest
from safetensors.torch import load_file, save_file

from tests.support import variants
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.lab.demo.run import speculative_flags
from vllm_ds4_overlay.lab.demo.server import random_prompt
from vllm_ds4_overlay.reference.numerics import dequantize_fp4, dequantize_fp8

pytestmark = pytest.mark.serve
ODD = {
    "num_attention_heads": 24,
    "o_groups": 6,
    "o_lora_rank": 256,
    "moe_intermediate_size": 1408,
    "vocab_size": 1001,
}


def case(name, tp, chip, logged, flags="", env=None, config=None, draft=None, marks=()):
    flags = [*flags.split(), *(speculative_flags(Draft(draft)) if draft else ())]
    config = {"draft": draft or "mtp", **(config or {})}
    return pytest.param(tp, chip, flags, env or {}, config, logged, id=name, marks=marks)


def extra(*arguments, **options):
    return case(*arguments, **options, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("tp", "chip", "flags", "env", "config", "logged"),
    [
        extra(
            "TP3 spawned, b12x A16",
            *(3, "sm120", "rotated (768/640/640), because b12x A16", "--moe-backend b12x"),
            {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_B12X_MOE_FP4_FORCE_A16": "1"},
        ),
        extra("TP5 padded", 5, "sm90", "padded (512/512/512/512/0)", env={"DS4_LAYOUT": "padded"}),
        extra("TP6", 6, "sm120", "rotated (384/384/256/256/384/384), because DeepGEMM"),
        case("TP7", 7, "sm90", "rotated (256/256/256/256/384/384/256), because Humming"),
        case(
            "another geometry, unquantized, TP4",
            *(4, "sm120", "heads 24 -> 32 (8/8/8/0)"),
            config=ODD | variants.UNQUANTIZED,
        ),
        extra(
            "b12x A8, padded",
            *(3, "sm120", "padded (768/768/512)", "--moe-backend b12x", {"DS4_LAYOUT": "padded"}),
        ),
        extra("another geometry, TP5", 5, "sm90", "(384/256/256/256/256)", config=ODD),
        extra("Pro's sizes", 3, "sm120", "heads 128 -> 144 (48/48/32)", config=variants.PRO),
        extra("FP8 experts", 3, "sm90", "rotated (768/640/640)", config=variants.FP8),
        extra("vision", 3, "sm120", "rotated", "--language-model-only", config=variants.VISION),
        extra("more ranks than groups", 9, "sm120", "heads 64 -> 72 (8/8/8/8/8/8/8/8/0)"),
        extra("expert parallel", 3, "sm120", "routed experts whole", "--enable-expert-parallel"),
        extra("pipeline", 3, "sm120", "rotated", "--pipeline-parallel-size 2"),
        extra("pipeline, MTP", 3, "sm120", "draft", "--pipeline-parallel-size 2", draft="mtp"),
        extra("data parallel", 3, "sm120", "(384/384/384/384/256/256)", "--data-parallel-size 2"),
        extra(
            "data and expert parallel",
            *(3, "sm120", "experts whole", "--data-parallel-size 2 --enable-expert-parallel"),
        ),
    ],
)
def test_answers_agree_with_transformers(
    serve, checkpoint, worst_error, tp, chip, flags, env, config, logged
):
    folder = checkpoint(**config)
    with serve(folder, tp, chip, flags, env) as server:
        completion = server.complete(random_prompt(21, 640), 5)
        assert logged in server.log()
    assert worst_error(folder, completion) < 0.07


@pytest.mark.thorough
def test_nvfp4_agrees_with_transformers_on_the_same_weights_in_bf16(
    serve, checkpoint, worst_error, tmp_path
):
    folder = checkpoint(**variants.NVFP4)
    with serve(folder, 3, "sm120") as server:
        completion = server.complete(random_prompt(21, 640), 5)
    tensors = load_file(folder / "model.safetensors")
    for matrix in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        weight = tensors[f"{matrix}.weight"]
        if f"{matrix}.scale" in tensors:
            weight = dequantize_fp8(weight, tensors.pop(f"{matrix}.scale"))
        elif tensors.pop(f"{matrix}.input_scale", None) is not None:
            scales = tensors.pop(f"{matrix}.weight_scale").float()
            weight = dequantize_fp4(weight, scales * tensors.pop(f"{matrix}.weight_scale_2"))
        tensors[f"{matrix}.weight"] = weight.bfloat16()
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    (tmp_path / "config.json").write_bytes(
        (checkpoint(**variants.UNQUANTIZED) / "config.json").read_bytes()
    )
    assert worst_error(tmp_path, completion) < 0.07
