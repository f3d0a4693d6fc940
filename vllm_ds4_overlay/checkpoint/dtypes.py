"""safetensors dtypes in torch, and the others that a checkpoint may use in their place."""

import torch

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I8": torch.int8,
}

_FLOATS = {torch.bfloat16, torch.float16, torch.float32}
ACCEPTED_DTYPES = {
    "BF16": _FLOATS,
    "F32": _FLOATS | {torch.float8_e8m0fnu},
    "F8_E4M3": {torch.float8_e4m3fn},
    "F8_E8M0": {torch.float8_e8m0fnu, torch.uint8, torch.float32},
    "I64": {torch.int64, torch.int32},
    "I8": {torch.int8, torch.uint8, torch.float4_e2m1fn_x2},
}
