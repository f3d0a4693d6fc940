"""A file that was written for another launcher is mended in one pass."""

import pytest

from tests.support.launch.commands import flag
from vllm_ds4_overlay.base.errors import BadInputError


def refusal(written, text):
    with pytest.raises(BadInputError) as refused:
        written(f"TP=3\n{text}")
    return str(refused.value)


def test_one_message_names_every_unknown_key_and_what_replaces_it(written):
    many = [f"BOX_{n}" for n in range(80)]
    named = ["HF_CACHE", "WORKER_HOST", "WORKER2_NCCL_IB_HCA", "WORKER_DIR", "EP", *many]
    said = refusal(written, "".join(f"{key}=1\n" for key in named))
    assert (
        "line 2: HF_CACHE is not a key (use HF_HOME), nor are WORKER_HOST (use NODE1_SSH), "
        "WORKER2_NCCL_IB_HCA (use NODE2_NCCL_IB_HCA), WORKER_DIR, "
        f"EP (use ENABLE_EXPERT_PARALLEL, which is 0 or 1), {', '.join(many)}."
    ) in said


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *(("MAX_SEQS", "MAX_NUM_SEQS"), ("GPUMEM", "GPU_MEM"), ("LOAD_FROMAT", "LOAD_FORMAT")),
        *((key, None) for key in ("CP_SIZE", "SP", "MODEL_FAMILY", "INDEXER_BACKEND", "SHM_SIZE")),
        *((key, None) for key in ("TP3_MAX_NUM_SEQS", "DSPARK_CAPACITY", "DSV4_ABLATE")),
    ],
)
def test_a_guess_is_made_only_for_a_slip(written, key, meant):
    guessed = f" (did you mean {meant}?)" if meant else ""
    assert f"{key} is not a key{guessed}." in refusal(written, f"{key}=1")


def test_the_keys_and_values_of_real_launch_files_work(written):
    found = written(
        "TP_SIZE=2\nMODE=mtp2\nGRAPH=auto\nJIT_MONITOR_MODE=warn\nLOAD_FORMAT=instanttensor\n"
        "INSTANTTENSOR_BACKEND=BUFFERED\nKV_OFFLOADING_SIZE=5.5\nENABLE_EXPERT_PARALLEL=1"
    )
    (node,) = found.nodes
    assert flag(node, "--speculative-config")["num_speculative_tokens"] == 2
    flags = ("--jit-monitor-mode", "--load-format", "--kv-offloading-size")
    assert [flag(node, name) for name in flags] == ["warn", "instanttensor", "5.5"]
    assert "--enable-expert-parallel" in node.argv and not found.warnings
    assert node.env["INSTANTTENSOR_BACKEND"] == "BUFFERED"


def test_kv_offload_is_off_at_zero_and_refused_where_vllm_would_stop(written):
    expandable = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    assert written(f"KV_OFFLOADING_SIZE=0.0\n{expandable}") == written(expandable)
    assert "line 2): vLLM cannot offload" in refusal(written, f"{expandable}\nKV_OFFLOADING_SIZE=8")
    assert "a number of GiB" in refusal(written, "KV_OFFLOADING_SIZE=five")


def test_a_forks_switches_are_named_with_their_replacements(written):
    names = ("USE_B12X_MOE", "PREFIX_CACHE_RETENTION_INTERVAL", "DSV4_SPEED", "TRITON_MLA_SPARSE")
    said = written("".join(f"VLLM_{name}=1\n" for name in names)).warnings
    assert [line.rpartition("; ")[2] for line in said] == [
        "use --prefix-cache-retention-interval",
        "use MOE_BACKEND=b12x",
        "VLLM_DSV4_SPEED, VLLM_TRITON_MLA_SPARSE have no effect, as vLLM 0.36 does not read them",
    ]
