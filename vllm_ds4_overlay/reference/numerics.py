"""Number formats, normalisation and RoPE, shared by the stand-ins."""

import torch
from torch import Tensor

from vllm_ds4_overlay.reference.rules import KernelRuleError

FP8_BLOCK = 128
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def scale_values(scales: Tensor) -> Tensor:
    return scales if scales.dtype == torch.float32 else scales.view(torch.float8_e8m0fnu).float()


def dequantize_fp8(weight: Tensor, scales: Tensor) -> Tensor:
    covered = (*scales.shape[:-2], *(size * FP8_BLOCK for size in scales.shape[-2:]))
    if covered != weight.shape:
        raise KernelRuleError(f"FP8 kernels take whole blocks, not {list(weight.shape)}")
    blocks = weight.float().unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
    return (blocks * scale_values(scales)[..., None, :, None]).reshape(weight.shape)


def dequantize_fp4(packed: Tensor, scales: Tensor) -> Tensor:
    """MXFP4 has an E8M0 scale for each 32 values, and NVFP4 a wider one for each 16."""
    group = 16 if scales.dtype == torch.float32 else 32
    if (*scales.shape[:-1], scales.shape[-1] * group // 2) != packed.shape:
        raise KernelRuleError(
            f"FP4 kernels take a scale for each {group} values, "
            f"not {list(scales.shape)} for {list(packed.shape)} bytes"
        )
    codes = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
    low_then_high = torch.cartesian_prod(codes, codes).flip(-1)
    values = torch.nn.functional.embedding(packed.int(), low_then_high)
    return values.reshape(*scales.shape, -1).mul_(scale_values(scales)[..., None]).flatten(-2)


def encode_fp4(values: Tensor) -> Tensor:
    """The nearest E2M1 code of each value, and on a tie the even one."""
    midpoints, sizes = torch.tensor(_E2M1).unfold(0, 2, 1).mean(1), values.abs().contiguous()
    below, above = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    return (torch.where(below % 2 == 0, below, above) + 8 * values.signbit()).to(torch.uint8)


def quantize_fp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """To MXFP4 along the last axis: the packed bytes, and their E8M0 scales."""
    groups = values.float().unflatten(-1, (-1, 32))
    exponents = torch.log2(groups.abs().amax(-1) / _E2M1[-1]).ceil().clamp(min=-126)
    codes = encode_fp4(groups / torch.exp2(exponents)[..., None]).flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponents + 127).to(torch.uint8)


def quantize_fp8(values: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """Along the last axis, with a power-of-two scale."""
    largest = values.abs().amax(-1).clamp(min=floor)
    scales = torch.exp2(torch.log2(largest / _FP8_MAX).ceil())
    return (values / scales[..., None]).to(torch.float8_e4m3fn), scales


def rms_normalize(values: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(values.float(), values.shape[-1:], eps=eps)


def rotate(values: Tensor, positions: Tensor, table: Tensor, inverse: bool = False) -> Tensor:
    """Turn adjacent pairs at the end of the last axis. A row of `table` is cosines, then sines."""
    turn = torch.complex(*table[positions].float().chunk(2, dim=-1))
    turn = (turn.conj() if inverse else turn)[:, *[None] * (values.dim() - 2)]
    result = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    torch.view_as_complex(result[..., -table.shape[-1] :].unflatten(-1, (-1, 2))).mul_(turn)
    return result
