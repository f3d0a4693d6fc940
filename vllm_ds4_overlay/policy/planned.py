"""What the shard plan cannot be used with, and when a size that divides gets it all the same."""

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import find_backend, moe_backend_on
from vllm_ds4_overlay.models.base import Architecture, Model
from vllm_ds4_overlay.policy.architectures import LAUNCH_RULES
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.plan import ROUTED, Layout

# The formats that read the folder's safetensors files, in the released layout.
CHECKED_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    "mistral",
)
# These hand every checkpoint tensor to the model's own loader; dummy asks for random weights.
_LOAD_FORMATS = (*CHECKED_FORMATS, "pt", "npcache", "dummy")


def check_plannable(request: LaunchRequest, architecture: Architecture) -> None:
    """Refuses what this architecture's plan is not verified with, and what would bypass it."""
    LAUNCH_RULES[architecture].check_verified(request)
    check_loading(request)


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


def judge_dividing_size(
    request: LaunchRequest, model: Model, layout: Layout, obstacle: str | None = None
) -> tuple[bool, str | None]:
    """Whether a size that divides gets the plan, and why not if vLLM then pads the experts.

    It does where rotation removes that padding, unless the plan would refuse the launch, or the
    caller knows another `obstacle`. The target and its draft get the plan together or not at all.
    """
    rules, chip = LAUNCH_RULES[type(model)], request.chip
    if not (rules.plans_dividing_sizes and request.nvidia and chip):
        return False, None
    backend = find_backend(moe_backend_on(chip, request.moe_backend))
    unpadded = request.parallel.tp * rules.stock_alignment(backend, chip)
    if not (backend.unequal_widths and model.dimensions[ROUTED].total % unpadded):
        return False, None
    if why := "DS4_LAYOUT says so" if layout is Layout.PADDED else obstacle:
        return False, why
    try:
        check_plannable(request, type(model))
    except BadInputError as error:
        return False, str(error).partition(". ")[0]
    return True, None
