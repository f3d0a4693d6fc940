"""The keys of a profile. A field's name in capitals is its key."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from vllm_ds4_overlay.launch import values as v
from vllm_ds4_overlay.plan.layout import Layout

MAX_NODES = 64
Backend = Literal["b12x-a16", "b12x-a8", "b12x-a8-dglin", "lucifer-default", "lucifer-cutlass"]
Mode = Literal["standard-mtp0", "standard-mtp2", "standard-mtp3", "dspark"]
GraphMode = Literal["NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"]
Kernel = Annotated[v.Word, v.LOWER]


def _key(about: str, *aliases: str, default: Any = None, node: bool = False, **limits: Any) -> Any:
    """`node`: NODE<n>_<KEY> may give it another value on one node."""
    extra: Any = {"aliases": aliases, "node": node}
    return Field(default, description=about, json_schema_extra=extra, **limits)


class Settings(BaseModel):
    """What one node is told. `None` leaves the choice to vLLM."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    model: v.Model | None = _key("Checkpoint folder or hub id", "MODEL_PATH", "MODEL_ID", node=True)
    revision: v.Word | None = _key("Hub revision", "MODEL_REVISION")
    served_model_name: v.Word | None = _key("The model's name in the API")
    gpus: v.Gpus | None = _key("GPUs to use, in PCI order", "CUDA_VISIBLE_DEVICES", node=True)
    tp: v.Count | None = _key(
        "Tensor-parallel size", "TP_SIZE", "TENSOR_PARALLEL_SIZE", ge=1, le=128
    )
    pp: v.Count = _key(
        "Pipeline stages", "PP_SIZE", "PIPELINE_PARALLEL_SIZE", default=1, ge=1, le=64
    )
    dp: v.Count = _key(
        "Data-parallel size", "DP_SIZE", "DATA_PARALLEL_SIZE", default=1, ge=1, le=64
    )
    dcp: v.Count = _key("Decode-context-parallel size", "DCP_SIZE", default=1, ge=1, le=128)
    pp_layers: v.Counts | None = _key(
        "Layers of each stage; by default split by bytes", "VLLM_PP_LAYER_PARTITION"
    )
    card_memory: v.Sizes | None = _key("Memory of a GPU, or of each one, such as 96GiB,96GiB,32GiB")

    backend: Annotated[Backend, v.DASHED] | None = _key("A set of kernels")
    moe_backend: Kernel | None = _key("vLLM's --moe-backend")
    layout: Annotated[Layout, v.LOWER] | None = _key("Routed-expert layout", "DS4_LAYOUT")
    mode: Annotated[Mode, v.DASHED] | None = _key("The draft, and the default checkpoint")
    mtp_tokens: v.Count | None = _key("Draft tokens with MTP", le=32)
    dspark_tokens: v.Count | None = _key("Draft tokens with DSpark", le=32)
    draft_tokens: v.Count | None = _key(
        "Draft tokens with either draft", "MTP_NUM_TOKENS", "NUM_SPECULATIVE_TOKENS", le=32
    )
    draft_sample_method: Annotated[Literal["probabilistic", "greedy"], v.LOWER] = _key(
        "How the draft samples", default="probabilistic"
    )
    draft_moe_backend: Kernel | None = _key("The draft's MoE backend")

    max_model_len: v.Count | None = _key("Longest sequence, in tokens", ge=1, le=1 << 24)
    max_num_seqs: v.Count | None = _key("Most sequences in a batch", ge=1, le=1 << 16)
    max_batched: v.Count | None = _key(
        "Most tokens in a batch", "MAX_NUM_BATCHED_TOKENS", ge=1, le=1 << 24
    )
    gpu_mem: v.Fraction | None = _key(
        "Fraction of each GPU's memory to use", "GPU_MEMORY_UTILIZATION", "GPU_MEM_UTIL", node=True
    )
    kv_cache_memory: v.Size | None = _key(
        "KV cache size on each GPU", "KV_CACHE_MEMORY_BYTES", ge=1 << 20
    )
    kv_cache_dtype: Annotated[Literal["fp8", "fp8_ds_mla", "fp8_e4m3", "auto"], v.LOWER] = _key(
        "KV cache format", default="fp8"
    )
    graph: v.Count | None = _key(
        "Largest CUDA graph, in tokens", "MAX_CUDAGRAPH_CAPTURE_SIZE", ge=1, le=1 << 16
    )
    breakable_cudagraph: v.Switch = _key("Breakable CUDA graphs", "VLLM_USE_BREAKABLE_CUDAGRAPH")
    cudagraph_mode: Annotated[GraphMode, v.UPPER] | None = _key("What CUDA graphs capture")

    pcie_allreduce: v.Switch = _key("This package's all-reduce", "DS4_ALLREDUCE")
    pcie_oneshot_min_size: v.Size | None = _key("Smallest message that it takes")
    pcie_oneshot_max_size: v.Size | None = _key("Largest one; 64KB if only the smallest is set")
    pcie_oneshot_single_channel: v.Switch = _key("One channel for all CUDA streams")
    p2p: v.Switch = _key("0 keeps NCCL and the all-reduce off peer-to-peer copies", node=True)
    numa_bind: v.Switch = _key("Bind each worker to its GPU's NUMA node", node=True)
    numa_nodes: v.Counts | None = _key("Each GPU's NUMA node; by default the host's", node=True)

    host: v.Address = _key("Address that the API binds", "VLLM_HOST", default="127.0.0.1")
    port: v.Count = _key("The API's port", "VLLM_PORT", default=8000, ge=1, le=65535)
    api_key: str | None = _key("Key that the API asks for", "VLLM_API_KEY", repr=False)

    nnodes: v.Count | None = _key("Number of nodes", ge=1, le=MAX_NODES)
    node_rank: v.Count = _key("The node that `serve` starts here", default=0, lt=MAX_NODES)
    headless: v.Switch = _key("Follows from NODE_RANK; checked if given")
    address: v.Address | None = _key("A node's address on the fabric", "VLLM_HOST_IP", node=True)
    ssh: v.Ssh | None = _key("A worker's ssh destination; by default its address", node=True)
    master_addr: v.Address | None = _key("The head's address; by default NODE0_ADDRESS")
    master_port: v.Count = _key("Port where the nodes meet", default=29501, ge=1, le=65535)
    extra_args: v.Flags = _key("More vLLM flags", "VLLM_EXTRA_ARGS", default=(), repr=False)


def _extra(name: str) -> Any:
    return Settings.model_fields[name].json_schema_extra


def aliases(name: str) -> tuple[str, ...]:
    return _extra(name)["aliases"]


def is_per_node(name: str) -> bool:
    return _extra(name)["node"]


FIELD_OF_KEY = {
    key: name for name in Settings.model_fields for key in (name.upper(), *aliases(name))
}

# Variables of vLLM and the libraries under it, handed on as they are.
PASSED_PREFIXES = (
    *("NCCL_", "VLLM_", "DS4_", "CUDA_", "GLOO_", "HF_", "TORCH", "PYTORCH_", "TRITON_"),
    *("FLASHINFER_", "B12X_", "DG_", "TILELANG_", "CUTE_", "UCX_", "OMP_", "NVSHMEM_", "CUBLAS"),
    *("TRANSFORMERS_", "TOKENIZERS_", "SAFETENSORS_", "TP_SOCKET_IFNAME", "HUGGING_FACE_HUB_TOKEN"),
    *("XDG_CACHE_HOME", "TMPDIR", "LD_LIBRARY_PATH"),
)

# Keys of the DGX Spark container recipes, with what to do instead.
FOREIGN = {
    "DSPARK_MODEL_HOST": "use MODEL",
    "DSPARK_MODEL": "use MODEL",
    "HF_CACHE": "use HF_HOME",
    "DSPARK_TMP_HOST": "",
    "DSPARK_VLLM_IMAGE": "",
    "TP3_PATCH_DIR": "",
    "VLLM_DSV4_TP_PAD": "",
    "JIT_MONITOR_MODE": "",
}
