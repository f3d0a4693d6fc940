"""Refuses the launches that cannot be right. `--dry-run` and the start both ask this."""

from contextlib import suppress

from vllm_ds4_overlay.base.drafts import FIX_BY_FLAG, wrong_draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import (
    attention_on,
    check_runs_on,
    check_takes_mxfp4,
    takes_ampere_path,
)
from vllm_ds4_overlay.hardware.cards import Capability, dotted
from vllm_ds4_overlay.hardware.p2p import check_all2all_without_p2p, p2p_objection
from vllm_ds4_overlay.models import find_architecture, read_model
from vllm_ds4_overlay.models.base import Architecture, Model
from vllm_ds4_overlay.policy.expert_parallel import (
    check_exchange,
    check_expert_offsets,
    check_takes_whole_experts,
)
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.policy.toolchain import deep_gemm_switches
from vllm_ds4_overlay.sharding.plan import ShardPlan
from vllm_ds4_overlay.sharding.storage import Format

# The formats that read the folder's safetensors files, in the released layout.
CHECKED_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    "mistral",
)
# These hand every checkpoint tensor to the model's own loader; dummy asks for random weights.
_LOAD_FORMATS = (*CHECKED_FORMATS, "pt", "npcache", "dummy")
_MEGA_ATTENTION = "FLASHMLA_MEGA_ATTN_DSV41"
_MEGA_MOE = ("deep_gemm_mega_moe", "flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm")
_FOR_THE_DRAFT = " for the draft (DRAFT_MOE_BACKEND, or moe_backend in --speculative-config)"


def check_request(request: LaunchRequest) -> None:
    """Refuses a request that would crash or be wrong. Other models pass, whatever they ask for."""
    config, model = request.config, None
    if (architecture := find_architecture(config)) is None:
        return
    if fault := wrong_draft(request.draft, architecture.draft_in(config), FIX_BY_FLAG):
        raise BadInputError(f"this checkpoint {fault}")
    with suppress(BadInputError):  # vLLM may still serve it, at a size that divides
        model = read_model(config)
    if request.nvidia:
        architecture.check_request(request)
        switches = deep_gemm_switches(request.env, [request.chip] if request.chip else [])
        if request.fp8_dense_layers and (problem := next(switches, None)):
            raise BadInputError(str(problem))
        _check_experts(request, model)
        _check_all2all(request)
    if architecture.needs_plan(config, request.parallel):
        model = model or read_model(config)
        request.check_plannable(architecture)
        ShardPlan(model.dimensions, request.parallel)
        check_loading(request)
        _check_uneven_experts(request, model.n_routed_experts)
    if request.nvidia and request.chip:
        check_attention_on(request.chip, request, architecture)
        _check_experts_on(request.chip, request, model)


def check_loading(request: LaunchRequest) -> None:
    """Refuses the options that would put weights in place without the plan."""
    size = f"at TP {request.parallel.tp}"
    if request.load_format not in _LOAD_FORMATS:
        raise BadInputError(
            f"--load-format {request.load_format} bypasses the shard plan that this model needs "
            f"{size}, and would give wrong weights. Use one of: {', '.join(_LOAD_FORMATS[:-1])}."
        )
    if request.weight_transfer:
        raise BadInputError(f"weights cannot be replaced {size}; drop --weight-transfer-config")
    if request.enable_lora:
        raise BadInputError(f"LoRA adapters are not sharded by the plan {size}; drop --enable-lora")


def check_attention_on(chip: Capability, request: LaunchRequest, kind: Architecture) -> None:
    """Refuses a chip, an attention backend or an indexer's cache for which there is no kernel."""
    on = f"on compute {dotted(chip)}"
    if not kind.runs_on(chip):
        raise BadInputError(f"there is no {kind.NAME} attention kernel {on}; use other GPUs")
    backend, dtypes = request.attention_backend or "", ["auto"]
    if takes_ampere_path(chip, request.env):
        on, runs = f"on the Ampere path (compute {dotted(chip)})", not backend
        dtypes += kind.AMPERE_INDEXER_DTYPES
    else:
        family = backend.partition("_")[0]
        runs = family in attention_on(chip) or family not in ("FLASHMLA", "FLASHINFER")
        runs &= backend != _MEGA_ATTENTION or chip[0] == 10
        dtypes += ["fp8", "mxfp4"] if chip[0] == 10 else ["fp8"]
    if not runs:
        raise BadInputError(
            f"--attention-backend {backend} does not run {on}; drop it, or the BACKEND that sets it"
        )
    if request.indexer_kv_dtype not in dtypes:
        raise BadInputError(
            f"there is no indexer_kv_dtype {request.indexer_kv_dtype:.60} {on}; drop it from "
            "--attention-config"
        )


def _check_experts_on(chip: Capability, request: LaunchRequest, model: Model | None) -> None:
    target, *draft = request.moe_backends
    check_runs_on(chip, target, model is not None and model.expert_format is Format.MXFP4)
    for backend in draft:
        mxfp4 = model is not None and model.draft_expert_format is Format.MXFP4
        check_runs_on(chip, backend, mxfp4, _FOR_THE_DRAFT)


def _check_all2all(request: LaunchRequest) -> None:
    """Refuses an all-to-all that needs P2P if that is off. The workers check one left to `auto`."""
    backend, why = request.all2all_backend, p2p_objection(request.env, ())
    if why and request.parallel.expert_parallel and backend not in ("auto", "naive"):
        check_all2all_without_p2p(backend, why)


def _check_experts(request: LaunchRequest, model: Model | None) -> None:
    parallel = request.parallel
    for backend in (backend for backend in request.moe_backends if backend in _MEGA_MOE):
        if backend == _MEGA_MOE[0] and not parallel.expert_parallel:
            raise BadInputError(f"the MoE backend {backend} needs --enable-expert-parallel")
        if model and model.n_routed_experts % parallel.ranks and not parallel.balanced:
            raise BadInputError(
                f"the MoE backend {backend} needs as many experts on every rank, and "
                f"{model.n_routed_experts} do not divide by {parallel.ranks}; use deep_gemm"
            )
    if parallel.expert_parallel and parallel.ranks > 1:
        for backend in request.moe_backends:
            check_takes_whole_experts(backend)
    if model and model.expert_format is Format.MXFP4:
        check_takes_mxfp4(request.moe_backend)
    if model and request.draft:
        if model.draft_expert_format is Format.MXFP4:
            check_takes_mxfp4(request.moe_backends[-1], _FOR_THE_DRAFT)
        if fault := model.draft_fault(model.config):
            raise BadInputError(fault)


def _check_uneven_experts(request: LaunchRequest, experts: int) -> None:
    """Refuses backends that get uneven experts wrong. The workers check one left to `auto`."""
    parallel = request.parallel
    if not parallel.expert_parallel or parallel.balanced:
        return
    for backend in request.moe_backends:
        check_expert_offsets(backend, experts, parallel.ranks)
    if request.all2all_backend != "auto":
        check_exchange(request.all2all_backend, experts, parallel)
