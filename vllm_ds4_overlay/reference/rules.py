"""What a real kernel would refuse, and so its reference does too."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.errors import Ds4Error

if TYPE_CHECKING:
    import torch

FLASHMLA_HEADS = (64, 128)
FLASHINFER_HEADS = (8, 16, 32, 64, 128)


class KernelRuleError(Ds4Error):
    """A GPU kernel would refuse this call."""


def check_heads(kernel: str, heads: int, legal: tuple[int, ...]) -> None:
    if heads not in legal:
        raise KernelRuleError(f"{kernel} takes {legal} heads, not {heads}")


def check_tensor(
    name: str, tensor: "torch.Tensor", dtype: "torch.dtype", *shapes: Sequence[int | None]
) -> None:
    """A real kernel neither reshapes nor converts. None in a shape stands for any length."""

    def fits(shape: Sequence[int | None]) -> bool:
        pairs = zip(shape, tensor.shape, strict=False)
        return len(shape) == tensor.dim() and all(want in (None, got) for want, got in pairs)

    if tensor.dtype != dtype or not any(map(fits, shapes)):
        wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
        raise KernelRuleError(
            f"{name} must be {dtype} {wanted}, not {tensor.dtype} {list(tensor.shape)}"
        )
