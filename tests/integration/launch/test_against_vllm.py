"""The installed vLLM takes every profile, and allocates what the plan says."""

import json
import os
import re
import shutil
from unittest import mock

import pytest

from tests.support.builds import engine_config, joined
from tests.support.launch import real_vllm
from tests.support.launch.commands import launch, release_config
from tests.support.rehearsal.commands import CARD_OF_PROFILE
from tests.support.zygote import RankError
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.hardware.backends import KERNELS, MOE_BACKENDS
from vllm_ds4_overlay.hardware.cards import CARDS, USUAL_CHIP
from vllm_ds4_overlay.launch.command import launch_of, read_deployment
from vllm_ds4_overlay.launch.flags import read_flags
from vllm_ds4_overlay.launch.keys import FIELD_OF_KEY
from vllm_ds4_overlay.launch.memory import estimate_of
from vllm_ds4_overlay.launch.profile import bundled_profiles, load_profile

# tests/integration/plugin/deepseek_v41 makes these comparisons for V4.1.
REAL = sorted(name for name in bundled_profiles() if name != "simulator" and "v41" not in name)
# vLLM keeps the hash-routing tables as int32, and stacks a copy of DSpark's KV projections.
SLACK = 16 * MIB


@pytest.fixture
def local(checkpoint, tmp_path_factory):
    """Keys that put a profile on loopback, with its checkpoint's config and a tiny tokenizer."""

    def local(name, *overrides):
        nodes, folder = launch(name, *overrides).nodes, tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps(release_config(nodes[0].argv[2])))
        for file in checkpoint().glob("tokenizer*"):
            shutil.copy(file, folder)
        addresses = [f"NODE{n}_ADDRESS=127.0.0.1" for n in range(len(nodes))]
        return [*overrides, f"MODEL={folder}", *addresses, "GPUS="]

    return local


def variables(node):
    """Less those that name another host's devices, or would start the all-reduce."""
    return {k: v for k, v in node.env.items() if not re.match("NCCL|GLOO|DS4_ALLREDUCE", k)}


# A draft of each kind, the Ampere path and a pipeline. The rest differ from these in size.
USUAL = ("3x-rtxpro6000", "3x-a100")
CASES = [
    *(pytest.param(name, marks=() if name in USUAL else pytest.mark.thorough) for name in REAL),
    "3x-rtxpro6000-dspark GPUS= TP=1 PP=3 CARD_MEMORY=96G,64G,48G",
    pytest.param(
        "3x-rtxpro6000 GPUS= TP=1 PP=2 BACKEND= MAX_BATCHED=2048", marks=pytest.mark.thorough
    ),
]


@pytest.mark.parametrize("words", CASES)
def test_a_profile_builds_and_allocates_what_the_plan_says(zygote, local, words):
    name, *overrides = words.split()
    keys = local(name, *overrides)
    nodes = launch(name, *keys).nodes
    on_one_host = [key for key in keys if not re.match("NODE[1-9]", key)]
    deployment = read_deployment(load_profile(name, [*on_one_host, "NNODES=1"]))
    chip, (node,) = CARDS[CARD_OF_PROFILE[name]].capability, launch_of(deployment).nodes
    planned = estimate_of(deployment, deployment.here.card_memory, chip)
    # The Ampere path's weights grow once they are loaded, which only a rehearsal counts.
    stored = estimate_of(deployment, deployment.here.card_memory, USUAL_CHIP)
    tp, firsts = deployment.cluster.tp, [gpu for gpu in planned.gpus if gpu.rank == 0]
    memory = [
        planned.kv_bytes or min(gpu.room_bytes for gpu in planned.gpus if gpu.stage == first.stage)
        for first in firsts
    ]

    def build(rank):
        import torch.distributed as dist

        from vllm_ds4_overlay.lab.sim import ampere

        ampere.install()
        parser = real_vllm.serve_parser()[0]
        if len(nodes) > 1:
            real_vllm.config_of(nodes[rank.number].argv, parser)
        with joined(rank, real_vllm.config_of(node.argv, parser)) as config:
            sizes, gathered = real_vllm.allocated(config), [None] * rank.size
            dist.all_gather_object(gathered, real_vllm.cache_layers(config))
            return *sizes, real_vllm.kv_cache(config, gathered[::tp], memory)

    simulated = {"DS4_SIM": "sm86"} if chip[0] == 8 else {}
    results = zygote.on_ranks(len(planned.gpus), build, variables(node) | simulated)
    for gpu, (weights, buffers, kv_cache) in zip(stored.gpus, results, strict=True):
        assert weights == pytest.approx(gpu.weight_bytes, abs=SLACK)
        assert buffers == pytest.approx(gpu.buffer_bytes, abs=MIB)
        assert kv_cache == (planned.kv_blocks, planned.kv_tokens, [g.block_bytes for g in firsts])


def test_vllms_config_takes_every_node_of_every_profile(zygote, local):
    launches = [launch(name, *local(name)) for name in REAL]
    commands = [(node.argv, variables(node)) for found in launches for node in found.nodes]

    def sizes():
        parser = real_vllm.serve_parser()[0]
        for argv, env in commands:
            with mock.patch.dict(os.environ, env):
                yield real_vllm.config_of(argv, parser).parallel_config.world_size

    expected = [found.deployment.cluster.world_size for found in launches for _ in found.nodes]
    assert zygote.run(lambda: list(sizes())) == expected


def test_vllms_scheduler_holds_as_many_users_as_the_plan_says(zygote, local):
    keys = ("TP=1", "KV_CACHE_MEMORY=6GiB", "MAX_BATCHED=4096", "MAX_NUM_SEQS=64", "BACKEND=")
    keys = local("3x-rtxpro6000", *keys, "MODE=standard-mtp0", "MAX_MODEL_LEN=128K")
    deployment = read_deployment(load_profile("3x-rtxpro6000", keys))
    (node,), planned = launch_of(deployment).nodes, estimate_of(deployment, ())
    argv = [*node.argv, "--no-enable-prefix-caching"]

    def held(rank):
        with joined(rank, real_vllm.config_of(argv, real_vllm.serve_parser()[0])) as config:
            real_vllm.allocated(config)
            layers = real_vllm.cache_layers(config)
            return real_vllm.requests_held(config, layers, planned.kv_bytes, planned.user_tokens)

    (found,) = zygote.on_ranks(1, held, variables(node))
    assert 10 < planned.users <= found <= 1.15 * planned.users


def test_every_backend_and_mode_passes_vllms_validation(zygote, local):
    modes = ("standard-mtp0", "standard-mtp2", "standard-mtp3", "dspark", "dspark-mtp0")
    pairs = zip(KERNELS, modes, strict=True)
    extra = ["-cc.cudagraph_num_of_warmups=3", "--speculative-config.num_speculative_tokens", "4"]
    commands = []
    for backend, mode in pairs:
        keys = (f"BACKEND={backend}", f"MODE={mode}", "NUMA_NODES=0,0,0")
        keys = local("3x-rtxpro6000", *keys)
        flags = extra if mode == "standard-mtp3" else []
        commands.append(launch("3x-rtxpro6000", *keys, flags=flags).nodes[0].argv)

    def validate():
        parser = real_vllm.serve_parser()[0]
        drafts = [real_vllm.config_of(argv, parser).speculative_config for argv in commands]
        graphs = parser.parse_args(list(commands[2][1:])).compilation_config
        merged = graphs.cudagraph_mode.name, graphs.cudagraph_num_of_warmups
        return [d and (d.method, d.num_speculative_tokens) for d in drafts], merged

    drafts, merged = zygote.run(validate)
    assert drafts == [None, ("mtp", 2), ("mtp", 4), ("dspark", 5), None]
    assert merged == ("FULL_AND_PIECEWISE", 3)


def test_vllms_own_names_are_never_taken_for_ours(zygote):
    def names():
        from typing import get_args

        from vllm import envs
        from vllm.config.kernel import InTreeMoEBackend

        flags = [action.option_strings for action in real_vllm.serve_parser()[1]._actions]
        return list(envs.environment_variables), flags, get_args(InTreeMoEBackend)

    known, spellings, backends = zygote.run(names)
    passed = [name for name in known if name.startswith("VLLM_") and name not in FIELD_OF_KEY]
    assert len(load_profile(None, [f"{name}=1" for name in passed]).passed(0)) == len(passed)
    for same in spellings:
        assert all(read_flags([spelt])[0].name in same for spelt in same), same
    assert set(MOE_BACKENDS) <= set(backends)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"decode_context_parallel_size": 2}, "DCP not support sliding window"),
        ({"kv_cache_dtype": "nvfp4_ds_mla"}, "nvfp4_ds_mla"),
    ],
    ids=["DCP", "nvfp4_ds_mla"],
)
def test_what_a_profile_refuses_vllm_refuses_later(zygote, checkpoint, arguments, said):
    folder = checkpoint()

    def start(rank):
        with joined(rank, engine_config(folder, 2, **arguments)) as config:
            real_vllm.allocated(config)
            real_vllm.kv_cache(config, [real_vllm.cache_layers(config)], [1 << 30])

    with pytest.raises(RankError, match=said):
        zygote.on_ranks(2, start)
