"""DeepSeek V4 on Ampere and Ada, which have neither FlashMLA nor DeepGEMM.

vLLM's A100 port of V4.1 supplies the attention and the indexer, and `compress.py` the one kernel
that it lacks. This module only decides and declares, so every launch may import it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.backends import takes_ampere_path
from vllm_ds4_overlay.plugin.hooks import Hooks

if TYPE_CHECKING:
    from torch import Tensor

_ATTENTION = "vllm.models.deepseek_v4.attention"
_UNTIL = "vLLM serves V4 on Ampere"
CONSTRUCTION_HOOKS, HOOKS = Hooks(_UNTIL), Hooks(_UNTIL)


def is_chosen() -> bool:
    """It asks the first GPU, as vLLM does. The start refuses a rank whose chip is unlike it."""
    from vllm.platforms import current_platform

    is_nvidia = current_platform.is_cuda() or Variable.SIM.text()
    if not (chip := current_platform.get_device_capability() if is_nvidia else None):
        return False
    return takes_ampere_path((chip.major, chip.minor), os.environ)


@CONSTRUCTION_HOOKS.wrap(
    "vllm.models.deepseek_v4.nvidia.model:_select_dsv4_attn_cls",
    reason="on Ampere and Ada it picks FlashMLA, which is not built for them",
)
def _attention_class(_original: object, _vllm_config: object) -> type:
    from vllm_ds4_overlay.plugin.deepseek_v4.ampere.attention import AmpereAttention

    return AmpereAttention


@CONSTRUCTION_HOOKS.wrap(
    f"{_ATTENTION}:DeepseekCompressor",
    reason="its kernels convert to FP8 and FP4 with instructions that Ampere lacks",
)
def _compressor(_original: object, *args: object, **kwargs: object) -> object:
    from vllm_ds4_overlay.plugin.deepseek_v4.ampere.compress import AmpereCompressor

    return AmpereCompressor(*args, **kwargs)


@CONSTRUCTION_HOOKS.wrap(
    f"{_ATTENTION}:dsa_indexer_uses_fp4",
    reason="Ampere's indexer scores MXFP4 keys, which it allows only on SM100",
)
def _indexer_uses_fp4(_original: object, _vllm_config: object) -> bool:
    return True


@HOOKS.wrap(
    "vllm.model_executor.kernels.mhc.tilelang:_hc_prenorm_gemm_outputs",
    reason="in the first layer it calls DeepGEMM on any chip",
)
def _without_deep_gemm(
    original: Callable[..., object], x: Tensor, fn: Tensor, *, hidden_size: int, **_: object
) -> object:
    """The first layer has one residual stream, where the call claims all of them."""
    return original(x, fn, hidden_size=hidden_size, hc_mult=x.shape[1] // hidden_size)
