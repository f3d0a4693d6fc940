"""What a launch is told at once, and what is left alone."""

import json
import os

import pytest

from tests.support.builds import build, engine_config, joined
from tests.support.zygote import RankError
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable, unknown_variables
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_hidden_layers": 1,
    "intermediate_size": 256,
    "vocab_size": 640,
}
STOCK_COMMUNICATOR = "vllm.distributed.device_communicators.cpu_communicator"


@pytest.fixture
def folder(tmp_path):
    def folder(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return folder


@pytest.mark.parametrize(
    ("config", "tp", "arguments", "message"),
    [
        (tiny_config(Draft.DSPARK), 3, {"draft": "mtp"}, "holds the DSpark draft and no MTP"),
        (tiny_config(Draft.DSPARK), 2, {"draft": "mtp"}, "holds the DSpark draft and no MTP"),
        (tiny_config(), 3, {"draft": "dspark"}, "holds the MTP draft and no DSpark"),
        *(
            (
                tiny_config(Draft.DSPARK, compress_ratios=[0, 4, 128, 4, 0, 0, 4]),
                tp,
                {"draft": "dspark"},
                r"compress_ratios\[6\] is 4 for draft stage mtp.2",
            )
            for tp in (1, 2, 3)
        ),
        (tiny_config(compress_ratios=[0, 4, 128, 4, 128]), 4, {"draft": "mtp"}, r"\[4\] is 128"),
        *(
            (tiny_config(), 3, {"load_format": name}, f"--load-format {name} bypasses")
            for name in ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache")
        ),
        *(
            (
                tiny_config(),
                3,
                {"enable_expert_parallel": True, "moe_backend": backend},
                f"splits 8 experts unevenly over 3 ranks, and {name}",
            )
            for backend, name in [
                ("flashinfer_trtllm", "TRT"),
                ("flashinfer_cutlass", "FlashInfer"),
            ]
        ),
        (tiny_config(), 3, {"enable_lora": True}, "drop --enable-lora"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(zygote, folder, config, tp, arguments, message):
    path = folder(config)
    with pytest.raises(RankError, match=message):
        zygote.run(lambda: bool(engine_config(path, tp, **arguments)))


@pytest.mark.parametrize("variable", ["DS4_LAYOUT", "DS4_ALLREDUCE", "DS4_AMPERE_SELFTEST"])
def test_a_misspelt_setting_is_refused(zygote, folder, variable):
    path = folder(tiny_config())
    with pytest.raises(RankError, match=f"{variable} cannot be 'rotate': .*auto"):
        zygote.run(lambda: bool(engine_config(path, 3)), {variable: "rotate"})


def test_a_misspelt_variable_stops_our_models_and_no_other(zygote, folder):
    path, env = folder(tiny_config()), {"DS4_LAYOT": "padded"}
    with pytest.raises(RankError, match=r"no variable DS4_LAYOT \(did you mean DS4_LAYOUT\?\)"):
        zygote.run(lambda: bool(engine_config(path, 2)), env)
    folder(LLAMA)
    assert zygote.run(lambda: bool(engine_config(path, 2)), env)


def test_only_a_slip_of_one_of_our_variables_is_refused():
    ours = [*Variable, Variable.FLAG_SECRET.format(12), "DS4_SUPERVISE_SSH"]
    linked = ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP_ADDR")
    kubernetes = [f"{service}_{end}" for service in ("DS4", "DS4_ALLREDUCE") for end in linked]
    env = dict.fromkeys([*ours, *kubernetes, "DS4_METAL", "LAYOT"], "1") | {"DS4_LAYOT": ""}
    assert unknown_variables(env) == ["DS4_METAL"]
    with pytest.raises(BadInputError, match=r"mean DS4_ALLREDUCE_MIN_SIZE.* mean DS4_AMPERE\?"):
        unknown_variables({"DS4_ALLREDUCE_MINSIZE": "1", "DS4_AMPER": "1"})


def test_a_missing_draft_ratio_means_uncompressed(zygote, folder):
    path = folder(tiny_config(Draft.DSPARK, compress_ratios=[0, 4, 128, 4]))

    def on_rank(rank):
        with joined(rank, engine_config(path, 3, "dspark")) as config:
            return [layer.attn.compress_ratio for layer in build(config, draft=True).model.layers]

    assert zygote.on_ranks(3, on_rank) == [[1, 1, 1]] * 3


def test_uneven_experts_are_refused_on_a_backend_that_vllm_chose_itself(zygote, folder):
    path = folder(tiny_config())

    def on_rank(rank):
        from vllm_ds4_overlay.lab.sim import chips

        chips.CHIPS["sm120"] = chips.Chip((12, 0), "flashinfer_trtllm", ())
        with joined(rank, engine_config(path, 3, enable_expert_parallel=True)) as config:
            build(config)

    with pytest.raises(RankError, match="TRT-LLM would then run the wrong experts"):
        zygote.on_ranks(3, on_rank)


def test_uneven_experts_are_refused_on_an_exchange_that_assumes_an_even_split(zygote, folder):
    path = folder(tiny_config())

    def check(replicas):
        flags = {"data_parallel_size": replicas, "all2all_backend": "deepep_high_throughput"}
        return bool(engine_config(path, 1, enable_expert_parallel=True, **flags))

    assert zygote.run(lambda: check(2))
    with pytest.raises(RankError, match=r"splits 8 experts.* send tokens to the wrong ranks"):
        zygote.run(lambda: check(3))


def test_nodes_that_differ_on_the_all_reduce_stop_instead_of_hanging(zygote, folder):
    path = folder(tiny_config())

    def on_rank(rank):
        os.environ["DS4_ALLREDUCE"] = "auto" if rank.number else "off"
        owners(path, 3)(rank)

    with pytest.raises(RankError, match=r"DS4_ALLREDUCE differs between ranks \['off', 'on'"):
        zygote.on_ranks(3, on_rank)


def test_the_layout_is_part_of_vllms_cache_keys(zygote, folder):
    path = folder(tiny_config())

    def key():
        return str(engine_config(path, 3).model_config.compile_factors())

    assert zygote.run(key, {"DS4_LAYOUT": "padded"}) != zygote.run(key, {"DS4_LAYOUT": "rotated"})


def owners(path, tp, draft=None, prepare=lambda: None):
    """On a rank: the modules of the model's, the draft's and the communicator's classes."""

    def on_rank(rank):
        from vllm.distributed import get_tp_group

        prepare()
        with joined(rank, engine_config(path, tp, draft)) as config:
            parts = [build(config, is_draft, "meta") for is_draft in {False, bool(draft)}]
            parts.append(get_tp_group().device_communicator)
        return [type(part).__module__ for part in parts]

    return on_rank


def test_a_size_that_divides_runs_vllms_own_classes(zygote, folder):
    found = zygote.on_ranks(2, owners(folder(tiny_config()), 2, "mtp"), {"DS4_ALLREDUCE": ""})
    nvidia = "vllm.models.deepseek_v4.nvidia"
    assert found[0] == [f"{nvidia}.model", f"{nvidia}.mtp", STOCK_COMMUNICATOR]


@pytest.mark.parametrize(
    ("mode", "communicator"),
    [("auto", STOCK_COMMUNICATOR), ("on", "vllm_ds4_overlay.plugin.communicator")],
)
def test_another_model_gets_our_all_reduce_only_on_request(zygote, folder, mode, communicator):
    found = zygote.on_ranks(2, owners(folder(LLAMA), 2), {"DS4_ALLREDUCE": mode})
    assert found[0][0].startswith("vllm.model_executor.models.")
    assert found[0][1] == communicator


def test_another_model_keeps_vllms_own_refusal(zygote, folder):
    path = folder(LLAMA)
    with pytest.raises(RankError, match=r"heads \(8\) must be divisible"):
        zygote.run(lambda: bool(engine_config(path, 3)))
