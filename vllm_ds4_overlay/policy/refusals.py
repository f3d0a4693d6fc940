"""Refuses the launches that cannot be right. `--dry-run` and the start both ask this."""

from vllm_ds4_overlay.base.drafts import FIX_BY_FLAG, wrong_draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import (
    DEEP_GEMM,
    MARLIN,
    attention_runs_on,
    check_runs_on,
    check_takes_mxfp4,
    find_backend,
    takes_ampere_path,
)
from vllm_ds4_overlay.hardware.cards import Capability, dotted
from vllm_ds4_overlay.hardware.p2p import check_all2all_without_p2p, p2p_objection
from vllm_ds4_overlay.models import find_architecture, find_model, read_model
from vllm_ds4_overlay.models.base import Architecture, Model
from vllm_ds4_overlay.policy.architectures import LAUNCH_RULES
from vllm_ds4_overlay.policy.patching.status import is_applied
from vllm_ds4_overlay.policy.planned import check_plannable
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.policy.toolchain import deep_gemm_switches
from vllm_ds4_overlay.sharding.plan import Parallelism, ShardPlan
from vllm_ds4_overlay.sharding.storage import Format

_OFFSET_PATCH = "uneven-expert-offset"
# Every other exchange sends a token to the rank that would own its expert in an even split.
_GATHERING = ("allgather_reducescatter", "naive")
_FOR_THE_DRAFT = " for the draft (DRAFT_MOE_BACKEND, or moe_backend in --speculative-config)"


def check_request(request: LaunchRequest) -> None:
    """Refuses a request that would crash or be wrong. Other models pass, whatever they ask for."""
    config = request.config
    if (architecture := find_architecture(config)) is None:
        return
    if fault := wrong_draft(request.draft, architecture.draft_in(config), FIX_BY_FLAG):
        raise BadInputError(f"this checkpoint {fault}")
    model = find_model(config)
    if request.nvidia:
        LAUNCH_RULES[architecture].check_kernels(request)
        switches = deep_gemm_switches(request.env, [request.chip] if request.chip else [])
        if request.fp8_dense_layers and (problem := next(switches, None)):
            raise BadInputError(str(problem))
        _check_experts(request, model)
        _check_all2all(request)
    # On a chip that has no kernel at all, the plan's advice to use another size would mislead.
    has_kernel = not request.chip or LAUNCH_RULES[architecture].runs_on(request.chip)
    if architecture.needs_plan(config, request.parallel) and has_kernel:
        model = model or read_model(config)
        check_plannable(request, architecture)
        ShardPlan(model.dimensions, request.parallel)
        _check_uneven_experts(request, model.n_routed_experts)
    if request.nvidia and request.chip:
        check_attention_on(request.chip, request, architecture)
        check_experts_on(request.chip, request, model)


def check_attention_on(chip: Capability, request: LaunchRequest, kind: Architecture) -> None:
    """Refuses a chip, an attention backend or an indexer's cache for which there is no kernel."""
    on, rules = f"on compute {dotted(chip)}", LAUNCH_RULES[kind]
    if not rules.runs_on(chip):
        raise BadInputError(f"there is no {kind.NAME} attention kernel {on}; use other GPUs")
    backend, dtypes = request.attention_backend or "", ["auto"]
    if takes_ampere_path(chip, request.env):
        on, runs = f"on the Ampere path (compute {dotted(chip)})", not backend
        dtypes += rules.ampere_indexer_dtypes
    else:
        runs = attention_runs_on(backend, chip)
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


def check_experts_on(chip: Capability, request: LaunchRequest, model: Model | None) -> None:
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
    for backend in request.moe_backends:
        facts = find_backend(backend)
        if facts.expert_parallel and not parallel.expert_parallel:
            raise BadInputError(f"the MoE backend {backend} needs --enable-expert-parallel")
        needs_even = facts.even_experts and not parallel.balanced
        if needs_even and model and model.n_routed_experts % parallel.ranks:
            raise BadInputError(
                f"the MoE backend {backend} needs as many experts on every rank, and "
                f"{model.n_routed_experts} do not divide by {parallel.ranks}; use {DEEP_GEMM}"
            )
        if facts.expert_parallel is False and parallel.expert_parallel and parallel.ranks > 1:
            raise BadInputError(
                f"the MoE backend {backend} has no expert parallelism. Drop "
                "--enable-expert-parallel, or use vLLM's default backend (in a profile, BACKEND=)."
            )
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


def check_expert_offsets(moe_backend: str, experts: int, ranks: int) -> None:
    backend = find_backend(moe_backend)
    if experts % ranks and backend.flashinfer and not is_applied(_OFFSET_PATCH):
        raise BadInputError(
            f"{_uneven(experts, ranks)}, and {backend.name} would then run the wrong experts. Drop "
            f"that flag, use --moe-backend {MARLIN} or {DEEP_GEMM}, or apply the patch "
            f"{_OFFSET_PATCH}."
        )


def check_exchange(exchange: str, experts: int, parallel: Parallelism) -> None:
    """Refuses an all-to-all that misroutes uneven experts. Only replicas exchange tokens."""
    ranks = parallel.ranks
    if experts % ranks and parallel.replicas > 1 and exchange not in _GATHERING:
        raise BadInputError(
            f"{_uneven(experts, ranks)}, and the exchange {exchange} would then send tokens to the "
            f"wrong ranks. Use --all2all-backend {_GATHERING[0]}."
        )


def _uneven(experts: int, ranks: int) -> str:
    return f"--enable-expert-parallel splits {experts} experts unevenly over {ranks} ranks"
