"""Random launches, judged by `--dry-run` and by vLLM's own config step. Run inside the zygote."""

import os
import shlex
from collections import Counter
from unittest import mock

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.launch import real_vllm
from tests.support.launch.commands import launch
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch import command

KEYS = {
    "TP": [1, 2, 3, 3, 4, 5, 6, 7],
    "PP": [1, 2],
    "DP": [1, 2],
    "MODE": ["standard-mtp0", "standard-mtp2", "dspark", "dspark-mtp0"],
    "BACKEND": ["b12x-a16", "b12x-a8", "lucifer-default", "lucifer-cutlass"],
    "DRAFT_MOE_BACKEND": ["marlin", "flashinfer_b12x"],
    "MAX_MODEL_LEN": [512, "auto", "16M"],
    "MAX_NUM_SEQS": [1, 4, 300],
    "MAX_BATCHED": [8, 256, 4096],
    "GRAPH": [1, 7, 512, "auto"],
    "CUDAGRAPH_MODE": ["NONE", "PIECEWISE", "FULL_AND_PIECEWISE"],
    "KV_CACHE_DTYPE": ["fp8_ds_mla"],
    "P2P": [0, 1],
    "LOAD_FORMAT": ["safetensors", "sharded_state"],
    "VLLM_USE_DEEP_GEMM": [0, 1],
    "VLLM_MARLIN_INPUT_DTYPE": ["int8"],
}
FLAGS = [
    *("--attention-backend B12X_MLA_SPARSE", "--attention-backend flashmla_sparse_dsv4"),
    *("-ac.backend FLASH_ATTN", "--kv-cache-dtype nvfp4_ds_mla", "--kv-cache-dtype auto"),
    *("--load-format b12x", "--load-format dummy", "--enable-lora", "--disable-lora"),
    *("-ep", "-ep --moe-backend deep_gemm_mega_moe", "--moe-backend deep_gemm_mega_moe"),
    *("-ep --all2all-backend deepep_v2", "--moe-backend Deep-Gemm", "--moe-backend hpc"),
    *("--linear-backend b12x", "--linear-backend deep_gemm", "--linear-backend nonesuch"),
    *("""--kernel-config '{"moe_backend": "marlin"}'""", "--kernel-config.linear_backend cutlass"),
    "--kernel-config.linear_backend_per_quant.fp8_block_w8a8 triton",
    *("--kernel-config.moe_bakend marlin", "--kernel-config marlin", "--enforce-eagre"),
    *("--dtype float16", "--dtype bfloat16", "--block-size 64", "--block-size 256", "--seed x"),
    *("--max-model-len 1k", "--max-model-len -1", "--max-num-batched-tokens 1.5k", "-O1"),
    *("--disable-prefix-caching", "--no-async-scheduling", "--enforce-eager", "--tensor-par 2"),
    *("--no-enable-chunked-prefill", "--cudagraph-capture-sizes 1 2 8", "--enforce-eager 1"),
    *("-cc.max_cudagraph_capture_size=16", """-cc '{"cudagraph_num_of_warmups": 2}'"""),
    *("--spec-tokens 3", "--spec-tokens 0", "--spec-method mtp", "-sc.method dspark"),
    *("""-sc '{"method": "ngram", "num_speculative_tokens": 2}'""", "--spec-method ngram"),
    *(
        "--hf-overrides.num_nextn_predict_layers 0",
        "--served-model-name a b",
        "--hf-overrides.expert_dtype fp8",
        "--hf-overrides.expert_dtype fp4",
        "--max 3",
    ),
]


def vllms_verdict(node, parser):
    """Its config, or what it raised."""
    with mock.patch.dict(os.environ, {k: v for k, v in node.env.items() if k[:4] != "GLOO"}):
        try:
            return real_vllm.config_of(node.argv, parser)
        except (Exception, SystemExit) as error:
            return error


def unchecked(keys, flags, folder):
    """The command that a refused launch would have been, as far as it can be made."""
    with (
        mock.patch.object(command, "check_deployment"),
        mock.patch.object(command, "_check_variables"),
        mock.patch.object(command, "launch_warnings", lambda *_: ()),
    ):
        try:
            return launch("simulator", *keys, flags=flags).nodes[0]
        except BadInputError:
            return None


def check_agreement(folders, examples):
    """Returns how many launches had each outcome."""
    parser, outcomes = real_vllm.serve_parser()[0], Counter()
    pairs = [f"{key}={value}" for key, values in KEYS.items() for value in values]

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.sampled_from(folders),
        st.lists(st.sampled_from(pairs), max_size=4, unique_by=lambda pair: pair.split("=")[0]),
        st.lists(st.sampled_from(FLAGS), max_size=2, unique=True),
    )
    def agree(folder, keys, flags):
        keys, flags = [f"MODEL={folder}", *keys], shlex.split(" ".join(flags))
        try:
            found = launch("simulator", *keys, flags=flags)
        except BadInputError as refusal:
            node = unchecked(keys, flags, folder)
            outcomes["refused by both" if node else "refused as written"] += 1
            if node:
                assert isinstance(vllms_verdict(node, parser), BaseException), refusal
            return
        config = vllms_verdict(found.nodes[0], parser)
        assert not isinstance(config, BaseException), config
        outcomes["started"] += 1
        assert config.parallel_config.world_size_across_dp == found.deployment.cluster.world_size
        assert config.model_config.served_model_name == found.model
        assert found.max_model_len in (None, config.model_config.max_model_len)

    agree()
    return outcomes
