"""A dry run reads from its command the very request that the start reads from vLLM's config."""

import os
import shlex
from dataclasses import fields, replace
from unittest import mock

from tests.support.launch import real_vllm
from tests.support.launch.commands import launch
from vllm_ds4_overlay.launch import checks
from vllm_ds4_overlay.launch.flags import options_in
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.policy.request import LaunchRequest

LAUNCHES = [
    "TP=3",
    "TP=2 PP=2 MODE=standard-mtp2 BACKEND=b12x-a16",
    "TP=2 DP=2 BACKEND=lucifer-cutlass -- -ep --all2all-backend naive",
    "MODEL={dspark} MODE=dspark DRAFT_MOE_BACKEND=marlin KV_CACHE_DTYPE=fp8_ds_mla",
    "MODEL={dspark} MODE=dspark -- -sc.model {dspark} -sc.moe_backend humming",
    "MODEL={mtp} -- -sc.method dspark -sc.model {dspark}",
    "DRAFT_MOE_BACKEND=marlin MODE=standard-mtp0 -- --attention-backend auto",
    "-- --spec-method ngram --spec-tokens 2 --dtype half --block-size 512",
    "-- --hf-overrides.dtype float16 --load-format SafeTensors --kv-cache-dtype auto",
    "-- -ac.backend flashmla_sparse_dsv4 -ac.indexer_kv_dtype fp8 --moe-backend Deep-Gemm",
    "-- --linear-backend deep_gemm --kernel-config.moe_backend marlin",
    "-- --linear-backend deep_gemm --kernel-config.linear_backend_per_quant.fp8_block_w8a8 triton",
    "-- --kernel-config.linear_backend_per_quant.mxfp8 triton --disable-lora",
    "MODEL={half} TP=2 -- --enable-lora",
    "TP=2 -- --enable-batch-sharded-sampling --weight-transfer-config.backend nccl",
    "DS4_SIM=sm90 VLLM_USE_DEEP_GEMM=0",
]


def of_dry_run(line):
    """The request goes to no check, so that values which the checks refuse are read too."""
    keys, _, flags = line.partition("-- ")
    with mock.patch.object(checks, "check_request") as check:
        (node,) = launch("simulator", *keys.split(), flags=shlex.split(flags)).nodes
    return check.call_args.args[0], node


def of_start(argv, env, parser):
    with (
        mock.patch.dict(os.environ, env),
        mock.patch("vllm_ds4_overlay.policy.refusals.check_request") as check,
    ):
        real_vllm.config_of(argv, parser)
        return replace(check.call_args.args[0], env=dict(os.environ))


def comparable(request):
    """vLLM's config has further keys, and its environment further variables."""
    model = read_model(request.config)
    return vars(request) | {
        "config": (model.dimensions, model.expert_format, model.draft, request.fp8_dense_layers),
        "env": request.env.get("VLLM_USE_DEEP_GEMM"),
    }


def test_both_readers_agree_on_every_field(zygote, checkpoint):
    folders = {"mtp": checkpoint(), "dspark": checkpoint("dspark")}
    folders["half"] = checkpoint(torch_dtype="float16")
    lines = [line if "MODEL=" in line else f"MODEL={{mtp}} {line}" for line in LAUNCHES]
    ours, nodes = zip(*(of_dry_run(line.format(**folders)) for line in lines), strict=True)
    commands = [(node.argv, node.env) for node in nodes]
    # A profile refuses this option by itself, so it is added to a finished command.
    commands.append((split := (*nodes[1].argv, "-dcp", "2"), nodes[1].env))
    ours += (replace(ours[1].filled("flag", options_in(split)), dtype=ours[1].dtype),)

    def starts():
        parser = real_vllm.serve_parser()[0]
        return [comparable(of_start(*command, parser)) for command in commands]

    ours, theirs = list(map(comparable, ours)), zygote.run(starts)
    for (argv, _), one, other in zip(commands, ours, theirs, strict=True):
        assert one == other, shlex.join(argv)
    names = [field.name for field in fields(LaunchRequest)]
    assert [name for name in names if all(one[name] == ours[0][name] for one in ours)] == ["nvidia"]
