"""The released configs and tensor lists, on every rank."""

import json
import zlib

import pytest
import torch

from tests.support.builds import build, engine_config, joined
from tests.support.real_data import (
    FLASH,
    FLASH_0731,
    GIB_PER_RANK_0731,
    config_folder,
    needs_real_data,
    real_config,
    real_tensors,
)
from tests.support.rejoin import shard_of
from vllm_ds4_overlay.checkpoint.dtypes import TORCH_DTYPES
from vllm_ds4_overlay.estimate.weights import Weights
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.sharding.plan import ExpertLayout, Parallelism

pytestmark = needs_real_data
THOROUGH = pytest.mark.thorough
PADDED = {"DS4_LAYOUT": "padded"}
# A draft's copies of what the checkpoint stores once.
COPIES = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight", "context_wkv_proj")


def catalogue(model):
    geometry = read_model(real_config(model))
    return geometry, [*geometry.target_tensors, *geometry.draft_tensors]


def implied_tensors(model):
    return [(name, s.dtype, s.shape) for s in catalogue(model)[1] for name in s.names()]


def gib_on_each_rank(zygote, model, draft, tp, env=None, tensors=real_tensors, **arguments):
    """Builds every layer on the meta device and feeds it every tensor."""

    def on_rank(rank):
        listed = tensors(model)
        kinds = {(dtype, shape) for _, dtype, shape in listed}
        meta = {k: torch.empty(k[1], dtype=TORCH_DTYPES[k[0]], device="meta") for k in kinds}
        total = 0
        with joined(rank, engine_config(config_folder(model), tp, draft, **arguments)) as config:
            for is_draft in (False, True) if draft else (False,):
                built = build(config, is_draft, "meta")
                loaded = built.load_weights((n, meta[dtype, shape]) for n, dtype, shape in listed)
                for name, parameter in built.named_parameters():
                    if not (is_draft and any(copy in name for copy in COPIES)):
                        assert name in loaded
                        total += parameter.nbytes * (2 if "tid2eid" in name else 1)  # stored as I64
        return total / 2**30

    return zygote.on_ranks(tp, on_rank, env)


@pytest.mark.parametrize("tp", [3, 5, 6, 7])
def test_0731_with_dspark_loads_whole_and_rotation_is_near_an_even_split(zygote, tp):
    largest = max(gib_on_each_rank(zygote, FLASH_0731, "dspark", tp))
    assert largest == pytest.approx(GIB_PER_RANK_0731[tp]["rotated"], abs=0.006)
    assert largest < 1.03 * GIB_PER_RANK_0731[tp]["even"]


@pytest.mark.parametrize("backend", ["b12x", "flashinfer_cutlass"])
def test_0731_padded(zygote, backend):
    env = PADDED | {"VLLM_B12X_MOE_FP4_FORCE_A16": "1"}
    sizes = gib_on_each_rank(zygote, FLASH_0731, "dspark", 3, env, moe_backend=backend)
    assert sizes == pytest.approx([GIB_PER_RANK_0731[3]["padded 128"]] * 3, abs=0.006)


@pytest.mark.parametrize("tp", [3, *(pytest.param(tp, marks=THOROUGH) for tp in (5, 6, 7))])
def test_flash_with_mtp_loads_whole_and_takes_what_the_plan_says(zygote, tp):
    geometry, specs = catalogue(FLASH)
    plan = geometry.plan(Parallelism(tp), ExpertLayout(alignment=64))
    planned = Weights.of(specs).on_ranks(plan)[0] / 2**30
    sizes = gib_on_each_rank(zygote, FLASH, "mtp", tp, PADDED, moe_backend="triton")
    assert sizes == pytest.approx([planned] * tp, abs=1e-5)


@THOROUGH
@pytest.mark.parametrize(
    ("model", "draft", "tp", "arguments"),
    [
        ("DeepSeek-V4-Pro", "mtp", 24, {}),
        ("DeepSeek-V4-Flash-0731-REAP-K160", "dspark", 3, {}),
        ("nvidia-DeepSeek-V4-Flash-NVFP4", None, 3, {"moe_backend": "marlin"}),
        ("DeepSeek-V4-Flash-Vision-Exp-reconstructed", "dspark", 3, {"language_model_only": True}),
    ],
)
def test_the_rest_of_the_family_loads_what_its_config_implies(zygote, model, draft, tp, arguments):
    geometry, specs = catalogue(model)
    specs = [spec for spec in specs if draft or not spec.name.startswith("mtp.")]
    plan = geometry.plan(Parallelism(tp), ExpertLayout(rotated=True))
    sizes = gib_on_each_rank(zygote, model, draft, tp, tensors=implied_tensors, **arguments)
    assert sizes == pytest.approx(
        [size / 2**30 for size in Weights.of(specs).on_ranks(plan)], abs=1e-3
    )


def test_a_real_size_layer_loads_exactly_at_tp3(zygote, tmp_path):
    one_layer = {"num_hidden_layers": 1, "vocab_size": 640, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(real_config(FLASH) | one_layer))

    def on_rank(rank):
        noise = torch.randint(
            1, 120, (40 << 20,), generator=torch.manual_seed(0), dtype=torch.uint8
        )
        tensors = {}
        for name, dtype, shape in real_tensors(FLASH):
            if name.startswith(("mtp.", "layers.")) and not name.startswith("layers.0."):
                continue
            size = torch.Size(640 if n == 129280 else n for n in shape)
            start = zlib.crc32(name.encode()) % (1 << 19) * 8  # a window of its own on the noise
            tensors[name] = noise[start:].view(TORCH_DTYPES[dtype])[: size.numel()].view(size)
        with joined(rank, engine_config(tmp_path, 3, moe_backend="triton")) as config:
            model = build(config)
            model.load_weights(tensors.items())
        checked = 0
        for name, tensor in tensors.items():
            # The fraction of each tensor on a rank: 704 of 2048 columns, or 3 of 8 groups or 6 of
            # 16 blocks.
            if ".experts." in name:
                share = 704 / 2048
            elif any(part in name for part in ("shared_", "wq_b", "wo_", "sink")):
                share = 3 / 8
            else:
                continue
            axis = int(".w2." in name or ".wo_b." in name)
            width = int(tensor.shape[axis] * share)
            real = tensor.split(width, axis)[rank.number]
            held = shard_of(model.model.layers[0], name.removeprefix("layers.0."))
            front, padding = held.split([real.shape[axis], width - real.shape[axis]], axis)
            assert torch.equal(front.view(torch.uint8), real.view(torch.uint8)), name
            assert not padding.view(torch.uint8).any(), name
            checked += 1
        return checked

    assert zygote.on_ranks(3, on_rank, PADDED) == [257 * 6 + 7] * 3
