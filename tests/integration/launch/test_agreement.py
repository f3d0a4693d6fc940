"""`--dry-run` and the start give one verdict, and what they refuse would really have failed."""

import json
import runpy
import shlex
import shutil

import pytest

from tests.integration.plugin.test_any_size import NVIDIA, SMALL
from tests.integration.plugin.test_config import LLAMA
from tests.support import ROOT
from tests.support.builds import build, engine_config, joined
from tests.support.launch import real_vllm
from tests.support.launch.agreement import check_agreement
from tests.support.launch.commands import call, launch
from tests.support.zygote import RankError
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.flags import command_line, read_options
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

SECRET = "s3cret-value"


@pytest.mark.parametrize("examples", [150, pytest.param(2000, marks=pytest.mark.thorough)])
def test_a_dry_run_accepts_exactly_what_vllms_config_step_accepts(zygote, checkpoint, examples):
    folders = [str(checkpoint()), str(checkpoint("dspark"))]
    outcomes = zygote.run(lambda: check_agreement(folders, examples))
    assert min(outcomes["started"], outcomes["refused by both"]) > examples // 5, outcomes


def test_the_table_of_options_is_the_installed_vllms(zygote):
    script = str(ROOT / "scripts/vllm_options.py")

    def compare():
        module = runpy.run_path(script)
        return module["table"](), json.loads(module["TABLE"].read_text())

    installed, recorded = zygote.run(compare)
    assert installed == recorded, "run scripts/list-vllm-options"


SPELLINGS = [
    "--max_model_len=25.6k --max-num-batched-tokens 2K --seed -1 -tp=3 -O2 -n2 --enforce-eag",
    "--disable-prefix-caching --no-disable-custom-all-reduce --no-enable-lora --enable-lora",
    "--middleware a.b --middleware c.d --served-model-name x y --chat-template '{{ a }}'",
    "-cc.custom_ops+ +a,+b -cc.custom_ops+=+c -cc.pass_config.fuse_norm_quant false -cc.mode=0",
    """--hf-overrides '{"a": "é \\" b"}' --additional-config.size 80g --response-role=-x""",
]


def test_rewritten_flags_mean_to_vllm_what_the_users_own_mean(zygote):
    def differences():
        parser = real_vllm.serve_parser()[0]
        for words in map(shlex.split, SPELLINGS):
            both = (words, command_line(read_options(words)))
            theirs, ours = (vars(parser.parse_args(["serve", "m", *one])) for one in both)
            yield from (name for name in theirs if repr(theirs[name]) != repr(ours[name]))

    assert zygote.run(lambda: list(differences())) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-- --attention-backend B12X_MLA_SPARSE", "does not run DeepSeek V4"),
        ("-- --load-format b12x", "bypasses the shard plan"),
        ("-- --kv-cache-dtype nvfp4_ds_mla", "use fp8"),
        ("-- -ep --moe-backend deep_gemm_mega_moe", "256 do not divide by 3"),
        ("BACKEND=b12x-a16 ENABLE_EXPERT_PARALLEL=1", "b12x has no expert parallelism"),
        ("TP=2 MODE=dspark DRAFT_MOE_BACKEND=b12x -- -ep", "b12x has no expert parallelism"),
        ("BACKEND=lucifer-cutlass -- -ep", "would then run the wrong experts"),
        ("MODE=dspark DRAFT_MOE_BACKEND=flashinfer_cutlass -- -ep", "run the wrong experts"),
        ("DP=2 -- -ep --all2all-backend deepep_v2", "send tokens to the wrong ranks"),
        ("-- --linear-backend b12x", "--linear-backend b12x would crash"),
        ("MODEL=INT4", "has no shard plan"),
    ],
)
def test_a_dry_run_exits_2_on_what_the_start_would_refuse(tmp_path, words, said):
    config = tiny_config() | {"quantization_config": {"quant_method": "auto-round", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (profile := tmp_path / "mine.env").write_text("TP=3\nMODEL=flash-0731")
    done = call("serve", profile, "--dry-run", *words.replace("INT4", str(tmp_path)).split())
    assert (done.status, done.out) == (2, "") and said in done.err


def test_a_drafts_backend_is_judged_by_the_experts_that_the_draft_stores(written, checkpoint):
    """NVIDIA's checkpoint has NVFP4 experts, and an MXFP4 draft."""
    profile = f"TP=2\nMODEL={checkpoint(**SMALL, **NVIDIA)}\nMOE_BACKEND=flashinfer_cutedsl"
    assert written(profile, "MTP_TOKENS=2", "DRAFT_MOE_BACKEND=marlin").nodes
    with pytest.raises(BadInputError, match=r"MXFP4 experts.* for the draft"):
        written(profile, "MTP_TOKENS=2")


def test_a_dry_run_believes_the_headers_over_the_config(written, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(**SMALL), tmp_path / "mislabelled")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"expert_dtype": "fp8"}))
    with pytest.raises(BadInputError, match="MXFP4 experts"):
        written(f"TP=2\nMODEL={folder}\nMOE_BACKEND=flashinfer_cutedsl")


def test_a_profiles_key_guards_every_route_of_any_model(zygote, written, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (node,) = written(f"MODEL={tmp_path}\nAPI_KEY={SECRET}").nodes

    def statuses():
        from starlette.testclient import TestClient
        from vllm.entrypoints.launchers.app import build_app

        args = real_vllm.serve_parser()[0].parse_args(list(node.argv[1:]))
        client = TestClient(build_app(args, ("generate",)))
        key = {"Authorization": f"Bearer {SECRET}"}
        return [client.get("/version", headers=headers).status_code for headers in ({}, key)]

    assert zygote.run(statuses, dict(node.secrets)) == [401, 200]


def test_a_quantization_without_a_plan_is_left_to_vllm_at_a_size_that_divides(written, tmp_path):
    config = tiny_config() | {"quantization_config": {"quant_method": "auto-round", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "could not be checked" in written(f"TP=2\nMODEL={tmp_path}").warnings[0]


def test_vllm_itself_fails_on_megamoe_with_uneven_experts(zygote, checkpoint):
    folder = checkpoint()

    def start(rank):
        config = engine_config(folder, 3, enable_expert_parallel=True)
        config.kernel_config.moe_backend = "deep_gemm_mega_moe"  # past our own refusal
        with joined(rank, config):
            build(config, device="meta")

    with pytest.raises(RankError, match="must be divisible by ep_size"):
        zygote.on_ranks(3, start)


@pytest.mark.parametrize(
    ("mode", "graph", "decode"), [("dspark", 100, 96), ("standard-mtp0", 8, 8)]
)
def test_graph_caps_every_graph_with_no_deprecated_option(zygote, checkpoint, mode, graph, decode):
    keys = [f"MODEL={checkpoint('dspark')}", f"MODE={mode}", f"GRAPH={graph}", "MAX_NUM_SEQS=64"]
    (node,) = launch("simulator", *keys, "CUDAGRAPH_MODE=FULL_AND_PIECEWISE").nodes

    def sizes():
        parser = real_vllm.serve_parser()[0]
        config, arguments = real_vllm.config_of(node.argv, parser), parser.parse_args(node.argv[1:])
        graphs = config.compilation_config = arguments.compilation_config  # the simulator has none
        deprecated = graphs.max_cudagraph_capture_size or arguments.max_cudagraph_capture_size
        config.model_config.enforce_eager = False
        config._set_cudagraph_sizes()
        widest = graphs.max_decode_cudagraph_capture_requests * (config.num_speculative_tokens + 1)
        return deprecated, graphs.max_cudagraph_capture_size, widest

    deprecated, largest, widest = zygote.run(sizes)
    assert deprecated is None and widest == decode <= largest <= graph


def test_vllm_gets_the_secrets_that_are_kept_out_of_its_command_and_its_log(zygote, written):
    url = f"https://me:{SECRET}@127.0.0.1/v1"
    flags = ["--otlp-traces-endpoint", url, "--additional-config.password", f'{SECRET}"\\é']
    (node,) = written("TP=3", flags=flags).nodes
    assert SECRET not in repr(node)

    def parse():
        import logging

        from vllm.logging_utils import ColoredFormatter

        found = real_vllm.serve_parser()[0].parse_args(list(node.argv[1:]))
        record = logging.LogRecord("vllm", 20, __file__, 1, "args: %s", (found,), None)
        logged = ColoredFormatter("%(message)s").format(record)
        return found.otlp_traces_endpoint, found.additional_config, logged

    *values, logged = zygote.run(parse, dict(node.secrets))
    assert values == [url, {"password": flags[-1]}]
    assert "127.0.0.1/v1" in logged and SECRET not in logged
    with pytest.raises(RankError, match="DS4_FLAG_1_SECRET; export it"):
        zygote.run(parse)
