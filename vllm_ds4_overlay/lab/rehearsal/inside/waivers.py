"""The checks that read back a value which no kernel has computed. Each still launches its work."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.transport.routes import FALLBACK
from vllm_ds4_overlay.transport.selftest import WrongSumError

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput

_TOKEN = 0  # It ends nothing, and the ids of its log-probabilities read back as 0 too.
HOOKS = Hooks(until="never: no kernel runs on the null GPU")


@HOOKS.wrap(
    "vllm_ds4_overlay.plugin.deepseek_v4.ampere.self_test:_mismatch",
    "flashinfer.experimental.b12x.moe.fused_moe._impl:_require_unit_weight_alphas",
    reason="it reads back the Ampere path's results, or scales that vLLM has just filled with ones",
)
def _unchecked(*_arguments: object, **_options: object) -> None:
    """None is how each of these passes."""


@HOOKS.wrap(
    "vllm_ds4_overlay.plugin.deepseek.draft_check:_is_plain_rope",
    reason="it reads the draft's RoPE table",
)
def _rope_unchecked(original: Callable[..., bool], *args: object) -> bool:
    original(*args)
    return True


@HOOKS.wrap(
    "vllm.models.deepseek_v41.nvidia.quantization:pack_for_gemv",
    reason="it reads back whether the 32 rows of each block share their scales",
)
def _scales_in_whole_blocks(original: Callable[..., object], *weights: torch.Tensor) -> object:
    """As a checkpoint's are. If they were not, vLLM would leave out its kernel for small steps."""
    with patch.object(torch, "equal", return_value=True):
        return original(*weights)


@HOOKS.wrap(
    "vllm_ds4_overlay.transport.selftest.batch:CheckBatch._verify",
    "vllm_ds4_overlay.transport.selftest.timer:AllReduceTimer._compare",
    reason="it compares the all-reduce's sums with the right ones",
)
def _sums_unchecked(original: Callable[..., None], *args: object) -> None:
    with suppress(WrongSumError):
        original(*args)


@HOOKS.wrap(
    "vllm_ds4_overlay.transport.selftest.timer:AllReduceTimer.run",
    reason="every route takes the same time, and a tie would leave all sizes to NCCL",
)
def _our_routes_win(original: Callable[..., dict[str, float]], *args: object) -> dict[str, float]:
    """Nothing can be timed here, and the rehearsal is there to run our kernel's launches."""
    return {name: 2.0 if name == FALLBACK else 1.0 for name in original(*args)}


@HOOKS.wrap(
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    reason="it reads the sampled tokens and the count of accepted drafts",
)
def _one_token_a_step(
    original: Callable[..., object],
    scheduler: "Scheduler",
    step: "SchedulerOutput",
    output: "ModelRunnerOutput",
) -> object:
    """Each request that is past its prompt gets one token, so every draft counts as rejected."""
    cached = step.scheduled_cached_reqs
    computed = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
    computed |= dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))

    def is_past_prompt(name: str) -> bool:
        request = scheduler.requests.get(name)
        done = computed[name] + step.num_scheduled_tokens[name]
        return request is not None and done >= request.num_prompt_tokens

    output.sampled_token_ids = [[_TOKEN] * is_past_prompt(name) for name in output.req_ids]
    output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = None
    return original(scheduler, step, output)


@HOOKS.wrap(
    "psutil:virtual_memory",
    reason="on a DGX Spark, vLLM takes the host's free memory for the GPU's",
)
def _shared_with_the_card(original: Callable[[], Any]) -> Any:
    host = original()
    if not (torch.cuda.is_initialized() and torch.cuda.get_device_properties().is_integrated):
        return host
    free, total = torch.cuda.mem_get_info()
    return host._replace(available=free, total=total)
