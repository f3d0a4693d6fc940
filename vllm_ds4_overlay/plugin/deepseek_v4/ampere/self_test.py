"""Compares each kernel of the Ampere path with its torch reference, on this rank's own GPU.

We cannot run these chips, so the owner's first start does. A GPU that has passed is remembered
until the kernels, the driver or the shapes change.
"""

import pkgutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.config import VllmConfig
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ds4_overlay.base.cache import built_once, digest
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin.deepseek_v4.ampere.cases import CASES, Case, Shapes

# The rms error of a row over the reference's rms. A code that rounds the other way costs a row of
# FP4 up to 0.08, and a misplaced or missing value far more.
_MEAN_LIMIT, _ROW_LIMIT = 0.02, 0.15
_KERNEL_PACKAGES = ("vllm", "torch", "triton", "tilelang", "nvidia-cutlass-dsl")
_WAY_PAST = (
    "Please report this with the card's name and the driver's version. To start without the "
    f"self-test, set {Variable.AMPERE_SELFTEST}=0, and then run `vllm-ds4 check`."
)


def check_kernels(layer: DeepseekV4DecoderLayer, vllm_config: VllmConfig) -> None:
    device, sizes = layer.hc_attn_fn.device, vllm_config.model_config.hf_text_config
    if device.type == "meta":
        return
    if Variable.AMPERE_SELFTEST.switch() is False:
        unchecked = f"whose kernels run unchecked, since {Variable.AMPERE_SELFTEST}=0"
        logger.warning("DS4 attention: the Ampere path, %s", unchecked)
        return
    logger.info("DS4 attention: the Ampere path, whose kernels are checked once on each GPU")
    shapes = Shapes(
        heads=layer.attn.n_local_heads,
        padded_heads=layer.attn.padded_heads,
        index_heads=sizes.index_n_heads,
        selected=sizes.index_topk,
        decode_rows=1 + vllm_config.num_speculative_tokens,
        hidden=sizes.hidden_size,
        streams=sizes.hc_mult,
    )

    def run_all() -> bytes:
        started, cases = monotonic(), [case for case in CASES if case.arises_at(shapes)]
        with torch.device("cpu"), set_default_torch_dtype(torch.float32):
            for case in cases:
                _check(case, shapes, device)
        logger.info("DS4 self-test: %d checks passed in %.1f s", len(cases), monotonic() - started)
        return b"passed"

    if device.type == "cpu":  # simulated, where there is no card to remember
        run_all()
        return
    from cuda.bindings.driver import cuDriverGetVersion

    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    card = (str(torch.cuda.get_device_properties(device).uuid), cuDriverGetVersion()[1])
    key = digest(shapes, card, sources, [version(name) for name in _KERNEL_PACKAGES])
    with built_once(f"ampere-self-test-{key}", run_all):
        pass


def _check(case: Case, shapes: Shapes, device: torch.device) -> None:
    kernel = pkgutil.resolve_name(case.kernel)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return _on_device(kernel, device, *args, **kwargs)
        except Exception as error:  # also those of the compilers, which have no common class
            raise Ds4Error(
                f"the kernel {case.kernel} failed its self-test: {error!s:.300} "
                f"({type(error).__name__}). It gave no numbers, so this points to this package, "
                f"vLLM or a compiler rather than to the card. {_WAY_PAST}"
            ) from error

    expected = case.run(case.reference, shapes)
    if fault := _mismatch(case.run(call, shapes), expected):
        raise Ds4Error(
            f"the kernel {case.kernel} gives wrong numbers on this GPU ({case.name}: {fault}), so "
            f"the model would too. {_WAY_PAST}"
        )


def _mismatch(found: list[Tensor], expected: list[Tensor]) -> str | None:
    for got, wanted in zip(found, expected, strict=True):
        got, wanted = got.float().flatten(0, -2), wanted.float().flatten(0, -2)
        errors = (got - wanted).square().mean(1).sqrt() / wanted.square().mean().sqrt()
        if not (errors.mean() < _MEAN_LIMIT and errors.max() < _ROW_LIMIT):
            return f"mean error {errors.mean():.3f}, worst row {errors.max():.3f}"
    return None


def _on_device(kernel: Callable[..., Any], device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """Calls it with copies of the same strides, and brings back what it returns or writes."""
    copies = []

    def there(tensor: Tensor) -> Tensor:
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        copies.append((tensor, copy.copy_(tensor)))
        return copy

    args, kwargs = tree_map_only(Tensor, there, (args, kwargs))
    result = tree_map_only(Tensor, Tensor.cpu, kernel(*args, **kwargs))
    for tensor, copy in copies:
        tensor.copy_(copy)
    return result
