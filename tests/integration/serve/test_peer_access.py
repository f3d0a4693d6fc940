"""With P2P off, nothing in a worker uses it; and no rank waits for another without a limit."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.builds import engine_config, joined
from tests.support.zygote import RankError

OURS = "vllm_ds4_overlay.plugin.communicator"
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **{"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1, "vocab_size": 640},
}


def after_joining(folder, tp, env_of_last_rank, **arguments):
    def on_rank(rank):
        from vllm import envs
        from vllm.distributed import get_tp_group, parallel_state

        if rank.number == tp - 1:
            os.environ.update(env_of_last_rank)
        with joined(rank, engine_config(folder, tp, **arguments)):
            peer_users = {
                "NCCL": os.environ.get("NCCL_P2P_DISABLE") != "1",
                "custom": parallel_state._ENABLE_CUSTOM_ALL_REDUCE,
                "symmetric memory": envs.VLLM_ALLREDUCE_USE_SYMM_MEM,
                "FlashInfer": envs.VLLM_ALLREDUCE_USE_FLASHINFER,
                "pipeline": envs.VLLM_PP_TRANSPORT != "nccl",
            }
            return sum(peer_users.values()), type(get_tp_group().device_communicator).__module__

    return on_rank


@pytest.mark.parametrize(
    ("tp", "env"),
    [(2, {"NCCL_P2P_DISABLE": "true"}), (3, {"NCCL_P2P_LEVEL": "LOC"})],
    ids=["a size that divides", "a planned size"],
)
def test_one_rank_turns_p2p_off_for_all_and_our_all_reduce_serves(zygote, checkpoint, tp, env):
    found = zygote.on_ranks(tp, after_joining(checkpoint(), tp, env), {"DS4_ALLREDUCE": ""})
    assert found == [(0, OURS)] * tp


def test_p2p_goes_off_without_our_all_reduce_too(zygote, checkpoint):
    on_rank = after_joining(checkpoint(), 2, {"DS4_ALLREDUCE_P2P": "0"})
    for users, communicator in zygote.on_ranks(2, on_rank, {"DS4_ALLREDUCE": "off"}):
        assert users == 0 and communicator != OURS


def test_without_an_objection_and_for_other_models_vllm_keeps_its_own(zygote, checkpoint, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    for folder, env in ((checkpoint(), {}), (tmp_path, {"NCCL_P2P_LEVEL": "LOC"})):
        on_rank = after_joining(folder, 2, env)
        for users, communicator in zygote.on_ranks(2, on_rank, {"DS4_ALLREDUCE": ""}):
            assert users == 5 and communicator != OURS


def test_an_all_to_all_that_needs_p2p_is_refused(zygote, checkpoint):
    deep_ep = {"enable_expert_parallel": True, "all2all_backend": "deepep_low_latency"}
    on_rank = after_joining(checkpoint(), 2, {"DS4_ALLREDUCE_P2P": "0"}, **deep_ep)
    with pytest.raises(RankError, match="deepep_low_latency all-to-all needs peer-to-peer"):
        zygote.on_ranks(2, on_rank)


def test_a_deadline_ends_a_wait_in_native_code_and_spares_a_step_that_ended():
    code = """
import ctypes, time
from vllm_ds4_overlay.plugin.deadlines import deadline
with deadline("the first step"):
    pass
time.sleep(1)
with deadline("the second step"):
    ctypes.CDLL(None).sleep(100)
"""
    env = os.environ | {"DS4_ALLREDUCE_CONNECT_TIMEOUT": "0.5"}
    ran = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=60
    )
    assert ran.returncode == 1
    assert ran.stderr.startswith("TimeoutError: the second step took more than 0.5 s")
    assert "P2P=0" in ran.stderr and len(ran.stderr.splitlines()) == 1
