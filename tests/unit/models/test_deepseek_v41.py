"""V4.1's config, tensor list and estimate, and the commands that show them."""

import json
from contextlib import suppress

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoint.commands import run
from tests.support.checkpoint.sparse import write_sparse
from tests.support.launch.commands import nvidia_smi
from tests.support.real_data import needs_real_data, real_config, real_tensors
from vllm_ds4_overlay.base.errors import BadInputError, NoPlanError
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.estimate.fit import Budget, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices, footprint
from vllm_ds4_overlay.estimate.host import HostTables
from vllm_ds4_overlay.launch.command import read_deployment
from vllm_ds4_overlay.launch.doctor.cards import check_host_memory
from vllm_ds4_overlay.launch.profile import load_profile
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.deepseek_v41.config import cut_to, flatten, with_text
from vllm_ds4_overlay.models.deepseek_v41.releases import FLASH, RELEASES
from vllm_ds4_overlay.policy.refusals import check_request
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.plan import Parallelism

CONFIG = RELEASES[FLASH]
MODEL = read_model(CONFIG)
PROFILE = "4x-rtxpro6000-v41"


@needs_real_data
def test_the_built_in_config_implies_exactly_the_released_tensors():
    released = real_config("DeepSeek-V4.1-Flash-reconstructed")
    assert read_model(released) == MODEL == read_model(flatten(released))
    for part in ("text_config", "vision_config", "quantization_config"):
        assert CONFIG[part].items() <= released[part].items()
    specs = (*MODEL.target_tensors, *MODEL.draft_tensors, *MODEL.foreign_tensors)
    implied = [(name, spec.dtype, spec.shape) for spec in specs for name in spec.names()]
    assert sorted(implied) == sorted(real_tensors("DeepSeek-V4.1-Flash"))


# Worked out from the released tensor list, without this package, and with the vision tower and
# Engram's projection whole on each rank. Where vLLM divides those, this much less is held.
@pytest.mark.parametrize(
    ("tp", "gib", "divided"),
    [(3, 96.9, 0), (4, 73.1, 0.9), (5, 59.0, 0.2), (6, 49.7, 0), (7, 43.1, 0), (8, 37.5, 1.0)],
)
def test_the_fullest_gpu_holds_what_the_tensor_list_gives(monkeypatch, tp, gib, divided):
    monkeypatch.setenv("DS4_SIM", "sm120")  # where every size gets the plan
    held = footprint.__wrapped__(MODEL, ShardingChoices(tp))
    assert max(held.weight_bytes(range(40))) / GIB == pytest.approx(gib - divided, rel=0.01)
    assert not any(held.plan.attention_free) and "no attention" not in held.plan.describe()


@pytest.mark.parametrize(("tp", "pinned"), [(3, 198), (4, 264), (5, 297), (6, 198), (8, 264)])
def test_pinned_tables_are_rounded_up_to_powers_of_two(tp, pinned):
    tables = HostTables.of(MODEL, tp)
    assert sum(tables.pinned) == pinned * GIB
    assert sum(tables.exact) / GIB == pytest.approx(188.8, abs=0.05)


@pytest.mark.parametrize(
    ("keys", "gib", "fix"),
    [
        ((), 250, None),
        ((), 128, "free or add"),
        (("EXTRA_ARGS=",), 250, "use_thp"),
        (("EXTRA_ARGS=--engram-config.cpu_offload false",), 1, None),
        (("EXTRA_ARGS=", "GPUS=", "NODE0_ADDRESS=192.0.2.1", "NODE1_ADDRESS=192.0.2.2"), 140, None),
    ],
)
def test_a_host_that_is_short_is_told_what_would_help(keys, gib, fix):
    found = list(check_host_memory(read_deployment(load_profile(PROFILE, keys)), gib * GIB))
    assert [fix in one.fix for one in found] == [True] * bool(fix)


@pytest.mark.parametrize(
    ("capability", "said"),
    [
        ("9.0", "Engram tables need"),
        ("8.0", "not verified with sm_80"),
        ("8.9", "no DeepSeek V4.1 attention kernel"),
    ],
)
def test_doctor_judges_the_chip_and_the_hosts_memory(tmp_path, capability, said):
    if psutil.virtual_memory().available > 188 * GIB and capability == "9.0":
        pytest.skip("this host would hold the tables")
    path = nvidia_smi(tmp_path, [81559] * 5, capability)
    done = run("doctor", "5x-80gb-v41", "--quick", PATH=path)
    assert done.returncode == 1 and said in " ".join(done.stdout.split())


def test_a_written_profile_puts_the_tables_on_huge_pages(tmp_path):
    run("plan", "v4.1-flash", "--gpu", "h100", "--gpus", 5, "--write-profile", tmp_path / "a.env")
    deployment = read_deployment(load_profile(str(tmp_path / "a.env"), ()))
    assert not list(check_host_memory(deployment, 190 * GIB))


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"env": {"VLLM_USE_DEEP_GEMM": "0"}}, "VLLM_USE_DEEP_GEMM=0"),
        ({"batch_sharded_sampling": True}, "--enable-batch-sharded-sampling"),
        ({"chip": (9, 0), "attention_backend": "FLASHINFER_MLA_SPARSE_DSV41"}, "--attention"),
    ],
)
def test_options_that_would_take_other_kernels_are_refused(asked, said):
    with pytest.raises(NoPlanError, match=said):
        check_request(LaunchRequest(CONFIG, Parallelism(5), **{"env": {}, "chip": (12, 0)} | asked))


def test_a_spark_must_hold_the_tables_too():
    assert estimate(MODEL, ShardingChoices(4, chip=(12, 1)), Budget((119 * GIB,))).fits is False
    assert estimate(MODEL, ShardingChoices(4), Budget((119 * GIB,))).fits


def test_a_pipeline_is_cut_only_where_no_cache_is_shared():
    stages = estimate(MODEL, ShardingChoices(2, pp=4), Budget()).stages
    assert [layers.start for layers in stages] == [0, 8, 14, 20]
    with pytest.raises(BadInputError, match="at most 6 pipeline stages"):
        estimate(MODEL, ShardingChoices(1, pp=7), Budget())


@given(st.integers(5, 40))
def test_a_cut_config_keeps_each_kind_of_layer(layers):
    cut = read_model(cut_to(CONFIG, layers))
    assert (cut.layers, set(cut.compress_ratios), cut.tower) == (layers, {0, 1, 2}, MODEL.tower)
    assert cut.engram.rows and set(cut.index_sources) > set(cut.kv_sources)
    assert cut.can_draft and (layers < 40 or cut == MODEL)


JUNK = st.sampled_from([None, 0, -1, 1, 41, 2**40, 1.5, "x", [], [0], [[1]], [99], {}, True])


@given(st.sampled_from(sorted(CONFIG["text_config"])), JUNK)
def test_a_broken_config_is_read_or_refused_in_words(key, value):
    with suppress(BadInputError):
        model = read_model(with_text(CONFIG, {key: value}))
        assert model.target_tensors and model.can_draft in (True, False)


@pytest.mark.parametrize(
    "change",
    [
        {"moe_quant_algo": "NVFP4"},
        {"expert_dtype": "fp8"},
        {"engram_embed_quant": "mxfp4"},
        {"weight_block_size": [128, 128]},
        {"ignored_layers": ["wo_a"]},
    ],
)
def test_another_quantization_has_no_plan(change):
    with pytest.raises(NoPlanError, match="only as released"):
        read_model(CONFIG | {"quantization_config": CONFIG["quantization_config"] | change})


def test_plan_says_that_three_96_gb_cards_do_not_fit_and_what_the_host_needs():
    done = run("plan", "v4.1-flash", "--tp", 3, "--gpu", "rtxpro6000")
    assert done.returncode == 1
    for words in ("Does not fit", "4 GPUs of", "198 GiB of host memory"):
        assert words in done.stdout


def test_plan_compares_only_the_sizes_that_a_chip_can_serve():
    plans = json.loads(run("plan", "v4.1-flash", "--gpu", "b200", "--json").stdout)["plans"]
    assert [(one["tp"], one["layout"]) for one in plans] == [(n, "padded") for n in (2, 4, 8)]
    done = run("plan", "v4.1-flash", "--gpu", "spark", "--tp", 3)
    assert done.returncode == 2 and "not verified with sm_121" in done.stderr


@pytest.mark.thorough
def test_verify_passes_what_tiny_writes(tmp_path):
    assert run("tiny", tmp_path, "--architecture", "v4.1").returncode == 0
    done = run("verify", tmp_path, "--tp", 5, "--deep")
    assert done.returncode == 0 and "rejoin bit for bit" in done.stdout
    assert run("tiny", tmp_path / "mtp", "--architecture", "v4.1", "--draft", "mtp").returncode == 2


@needs_real_data
@pytest.mark.thorough
def test_verify_knows_every_released_tensor_and_misses_a_table(tmp_path):
    listed = [
        one for one in real_tensors("DeepSeek-V4.1-Flash") if "14.engram.embed.w" not in one[0]
    ]
    write_sparse(tmp_path, CONFIG, listed, 8, filled=False)
    done = run("verify", tmp_path, "--tp", 3, "--json", DS4_ALLOW_ZEROS="1")
    (problem,) = json.loads(done.stdout)["problems"]
    assert "lacks layers.14.engram.embed.weight" in problem
