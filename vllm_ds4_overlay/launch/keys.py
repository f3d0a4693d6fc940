"""The keys of a profile. A field's name in capitals is its key."""

import re
import shlex
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from vllm_ds4_overlay.base import values
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.backends import KERNELS, MOE_BACKENDS
from vllm_ds4_overlay.launch.entries import without_comments
from vllm_ds4_overlay.launch.vllm_options import flag_of_key
from vllm_ds4_overlay.sharding.plan import Layout

MAX_NODES = 64
MODES = {
    "standard-mtp0": (Draft.MTP, 0),
    "standard-mtp2": (Draft.MTP, 2),
    "standard-mtp3": (Draft.MTP, 3),
    "mtp0": (Draft.MTP, 0),
    "mtp2": (Draft.MTP, 2),
    "mtp3": (Draft.MTP, 3),
    "dspark": (Draft.DSPARK, 5),
    "dspark-mtp0": (Draft.DSPARK, 0),
}
_GRAPH_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
_KV_DTYPES = ("fp8", "fp8_ds_mla")
_NVFP4_KV = "vLLM 0.36 refuses it for V4, but only once the model is built; write fp8"


def _one_of(choices: Collection[str], **refused: str) -> BeforeValidator:
    """Accepts one of the choices, in any case, and with - or _."""
    by_spelling = {choice.lower().replace("-", "_"): choice for choice in choices}

    def read(text: str) -> str:
        spelling = text.lower().replace("-", "_")
        if spelling not in by_spelling:
            listed = f"write one of {', '.join(choices)}"
            guess = values.guess(spelling, by_spelling)
            raise ValueError(
                refused.get(spelling) or listed + values.did_you_mean(by_spelling.get(guess))
            )
        return by_spelling[spelling]

    return BeforeValidator(read)


Count = Annotated[int, BeforeValidator(values.read_count)]
Counts = Annotated[tuple[int, ...], BeforeValidator(values.read_counts)]
Length = Annotated[int, BeforeValidator(values.read_length)]
Size = Annotated[int, BeforeValidator(values.read_size)]
Memory = Annotated[int, BeforeValidator(values.read_memory)]
Sizes = Annotated[tuple[int, ...], BeforeValidator(values.read_sizes)]
Chip = Annotated[tuple[int, int], BeforeValidator(values.read_chip)]
Fraction = Annotated[float, BeforeValidator(values.read_fraction)]
Switch = Annotated[bool | None, BeforeValidator(values.read_switch)]
Word = Annotated[str, BeforeValidator(values.read_word)]
Checkpoint = Annotated[str, BeforeValidator(values.read_model_name)]
Address = Annotated[str, BeforeValidator(values.read_address)]
Ssh = Annotated[str, BeforeValidator(values.read_ssh)]
Gpus = Annotated[tuple[str, ...], BeforeValidator(values.read_gpus)]
Flags = Annotated[
    tuple[str, ...], BeforeValidator(lambda text: shlex.split(without_comments(text)))
]
Names = Annotated[tuple[str, ...], BeforeValidator(values.read_names)]
ApiKey = Annotated[str, BeforeValidator(values.read_api_key)]
LengthOrAuto = Annotated[int | None, BeforeValidator(values.or_auto(values.read_length))]
Backend = Annotated[str, _one_of(KERNELS)]
MoeBackend = Annotated[str, _one_of(MOE_BACKENDS)]
KvDtype = Annotated[str, _one_of(_KV_DTYPES, nvfp4_ds_mla=_NVFP4_KV)]


def _key(about: str, *aliases: str, default: Any = None, node: bool = False, **limits: Any) -> Any:
    """Declares a key. With `node`, NODE<n>_<KEY> may give it another value on one node."""
    extra: Any = {"aliases": tuple(map(str, aliases)), "per_node": node}
    return Field(default, description=about, json_schema_extra=extra, **limits)


class Settings(BaseModel):
    """One node's typed settings. `None` leaves the choice to vLLM."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    model: Checkpoint | None = _key(
        "Checkpoint folder or hub id", "MODEL_PATH", "MODEL_ID", node=True
    )
    revision: Word | None = _key("Hub revision", "MODEL_REVISION")
    served_model_name: Names | None = _key("The model's names in the API")
    gpus: Gpus | None = _key("GPUs to use, in PCI order", "CUDA_VISIBLE_DEVICES", node=True)
    tp: Count | None = _key("Tensor-parallel size", "TP_SIZE", "TENSOR_PARALLEL_SIZE", ge=1, le=128)
    pp: Count = _key("Pipeline stages", "PP_SIZE", "PIPELINE_PARALLEL_SIZE", default=1, ge=1, le=64)
    dp: Count = _key("Data-parallel size", "DP_SIZE", "DATA_PARALLEL_SIZE", default=1, ge=1, le=64)
    dcp: Count = _key(
        "Decode-context-parallel size; V4 takes only 1", "DCP_SIZE", default=1, ge=1, le=128
    )
    pp_layers: Counts | None = _key(
        "Layers of each stage; by default split by bytes", "VLLM_PP_LAYER_PARTITION"
    )
    card_memory: Sizes | None = _key("Memory of a GPU, or of each one, such as 96GiB,96GiB,32GiB")
    card_chip: Chip | None = _key("The GPUs' compute capability; the estimate assumes 12.0")

    backend: Backend | None = _key(", ".join(KERNELS))
    moe_backend: MoeBackend | None = _key("vLLM's --moe-backend")
    layout: Annotated[Layout, _one_of(tuple(Layout))] | None = _key(
        "Routed experts: auto, rotated or padded", Variable.LAYOUT
    )
    mode: Annotated[str, _one_of(MODES)] | None = _key(", ".join(MODES))
    mtp_tokens: Count | None = _key("Draft tokens with MTP", le=32)
    dspark_tokens: Count | None = _key("Draft tokens with DSpark", le=32)
    draft_tokens: Count | None = _key(
        "Draft tokens with either draft", "MTP_NUM_TOKENS", "NUM_SPECULATIVE_TOKENS", le=32
    )
    draft_sample_method: Annotated[str, _one_of(("probabilistic", "greedy"))] = _key(
        "How the draft samples", default="probabilistic"
    )
    draft_moe_backend: MoeBackend | None = _key("The draft's MoE backend")

    max_model_len: LengthOrAuto = _key("Longest sequence, in tokens; auto takes what fits")
    max_num_seqs: Count | None = _key("Most sequences in a batch", ge=1, le=1 << 16)
    max_batched: Length | None = _key("Most tokens in a batch", "MAX_NUM_BATCHED_TOKENS")
    gpu_mem: Fraction | None = _key(
        "Fraction of each GPU's memory to use", "GPU_MEMORY_UTILIZATION", "GPU_MEM_UTIL", node=True
    )
    kv_cache_memory: Memory | None = _key("KV cache size on each GPU", "KV_CACHE_MEMORY_BYTES")
    kv_cache_dtype: KvDtype = _key("KV cache format", default="fp8")
    graph: LengthOrAuto = _key("Largest CUDA graph, in tokens", "MAX_CUDAGRAPH_CAPTURE_SIZE")
    breakable_cudagraph: Switch = _key("Breakable CUDA graphs", "VLLM_USE_BREAKABLE_CUDAGRAPH")
    cudagraph_mode: Annotated[str, _one_of(_GRAPH_MODES)] | None = _key("What CUDA graphs capture")

    pcie_allreduce: Switch = _key("This package's all-reduce", Variable.ALLREDUCE)
    pcie_oneshot_min_size: Size | None = _key("Smallest message that it takes")
    pcie_oneshot_max_size: Size | None = _key("Largest one; 64KB if only the smallest is set")
    pcie_oneshot_single_channel: Switch = _key("One channel for all CUDA streams")
    p2p: Switch = _key("0 keeps vLLM, NCCL and the all-reduce off peer-to-peer copies", node=True)
    numa_bind: Switch = _key("Bind each worker to its GPU's NUMA node", node=True)
    numa_nodes: Counts | None = _key("Each GPU's NUMA node; by default the host's", node=True)

    host: Address = _key("Address that the API binds", "VLLM_HOST", default="127.0.0.1")
    port: Count = _key("The API's port", "VLLM_PORT", "SERVER_PORT", default=8000, ge=1, le=65535)
    api_key: ApiKey | None = _key("Key that the API asks for", "VLLM_API_KEY", repr=False)
    allow_no_key: Switch = _key("1 lets a HOST that others can reach serve without API_KEY")

    nnodes: Count | None = _key("Number of nodes", ge=1, le=MAX_NODES)
    node_rank: Count = _key("The node that `serve` starts here", default=0, lt=MAX_NODES)
    headless: Switch = _key("Follows from NODE_RANK; checked if given")
    address: Address | None = _key("A node's address on the fabric", "VLLM_HOST_IP", node=True)
    ssh: Ssh | None = _key("A worker's ssh destination; by default its address", node=True)
    master_addr: Address | None = _key("The head's address; by default NODE0_ADDRESS")
    master_port: Count = _key("Port where the nodes meet", default=29501, ge=1, le=65535)
    extra_args: Flags = _key(
        "More vLLM flags", "VLLM_EXTRA_ARGS", "EXTRA_VLLM_ARGS", default=(), repr=False
    )


_EXTRA: dict[str, Any] = {
    name: key.json_schema_extra for name, key in Settings.model_fields.items()
}
PER_NODE = {name for name, extra in _EXTRA.items() if extra["per_node"]}
FIELD_OF_KEY = {key: name for name in _EXTRA for key in (name.upper(), *_EXTRA[name]["aliases"])}


def describe_keys() -> list[dict[str, Any]]:
    return [
        {
            "key": name.upper(),
            "about": key.description,
            "default": None if key.default == () else key.default,
            **_EXTRA[name],
        }
        for name, key in Settings.model_fields.items()
    ]


# Variables of vLLM and the libraries under it, handed on as they are.
PASSED_PREFIXES = (
    *("NCCL_", "VLLM_", "DS4_", "CUDA_", "GLOO_", "HF_", "TORCH", "PYTORCH_", "TRITON_"),
    *("FLASHINFER_", "B12X_", "DG_", "TILELANG_", "CUTE_", "UCX_", "OMP_", "NVSHMEM_", "CUBLAS"),
    *("TRANSFORMERS_", "TOKENIZERS_", "SAFETENSORS_", "TP_SOCKET_IFNAME", "HUGGING_FACE_HUB_TOKEN"),
    *("XDG_CACHE_HOME", "TMPDIR", "LD_LIBRARY_PATH", "PYTHON", "MAX_JOBS", "NVCC_"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "LD_PRELOAD", "DJ_JIT_", "OTEL_"),
    "INSTANTTENSOR_",
)

# Keys of other launchers for this model, with what to do instead.
FOREIGN = {
    **dict.fromkeys(("DSPARK_MODEL_HOST", "DSPARK_MODEL", "STANDARD_MODEL"), "use MODEL"),
    **dict.fromkeys(
        ("DSPARK_TMP_HOST", "DSPARK_VLLM_IMAGE"), "it is for another launcher's container"
    ),
    **dict.fromkeys(("TP3_PATCH_DIR", "VLLM_DSV4_TP_PAD"), "this package needs no patch"),
    # EP=1 is "on" to one launcher, and a size that means "off" to another.
    **dict.fromkeys(
        ("EP", "EP_SIZE", "EXPERT_PARALLEL"), "use ENABLE_EXPERT_PARALLEL, which is 0 or 1"
    ),
    "DSPARK_REVISION": "use REVISION",
    "DSPARK_API_KEYS": "use API_KEY",
    "DSPARK_DEPTH_MODE": "the depth is fixed, at DSPARK_TOKENS",
    "HF_CACHE": "use HF_HOME",
    "ALLREDUCE_MODE": "use PCIE_ALLREDUCE",
    "LMCACHE_MODE": "use KV_OFFLOADING_SIZE",
    "PREFIX_CACHE": "use ENABLE_PREFIX_CACHING",
}
_NODE_KEY = re.compile(r"NODE_?(\d{1,4})_(.+)")


def split_key(key: str) -> tuple[int | None, str]:
    """The node that a key is for, if it names one, and the key in its usual spelling."""
    key = key.upper().replace("-", "_")
    match = _NODE_KEY.fullmatch(key)
    return (int(match[1]), match[2]) if match else (None, key)


def is_passed(key: str) -> bool:
    return key.startswith(PASSED_PREFIXES) and not flag_of_key(key)


def is_known(key: str) -> bool:
    return key in FIELD_OF_KEY or key.startswith(PASSED_PREFIXES) or bool(flag_of_key(key))
