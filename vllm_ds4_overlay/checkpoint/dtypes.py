"""safetensors' names for torch's dtypes, and the conversion of scales between them."""

import torch

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.checkpoint.ledger import inexact_scale

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I64": torch.int64,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_E8M0 = torch.float8_e8m0fnu
_ENDINGS = (".scale", ".weight_scale", ".weight_scale_inv")  # as released, and as vLLM names them
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype)


def convert_scale(name: str, tensor: torch.Tensor, exponents: bool) -> torch.Tensor:
    """The same numbers, as E8M0 if `exponents` and as FP32 if not. Other tensors pass through.

    vLLM builds FP32 scales beside FP8 experts, and E8M0 exponents beside FP4 ones. Its loaders copy
    one kind into the other without converting, so an exponent byte of 120 becomes a scale of 120.
    """
    if not name.endswith(_ENDINGS) or tensor.dtype == torch.float8_e4m3fn:  # NVFP4's own
        return tensor
    if tensor.dtype == torch.uint8:
        tensor = tensor.view(_E8M0)
    if not exponents:
        return tensor.float()
    converted = tensor.to(_E8M0)
    # A scale of zero stands beside a block of zeros, where any scale is as good.
    if (
        converted is tensor
        or tensor.is_meta
        or ((converted.float() == tensor) | (tensor == 0)).all()
    ):
        return converted
    raise BadInputError(inexact_scale(name))
