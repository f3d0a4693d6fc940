"""The checks that read back a value which no kernel has computed. Each still launches its work."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.plugin.hooks import Hook
from vllm_ds4_overlay.transport.routes import FALLBACK

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput

_TOKEN = 0  # It ends nothing, and the ids of its log-probabilities read back as 0 too.


def _rope_unchecked(original: Callable[..., str | None], *args: object) -> str | None:
    fault = original(*args)
    return None if fault == "scaled RoPE instead of plain" else fault


def _sums_unchecked(original: Callable[..., None], *args: object) -> None:
    try:
        original(*args)
    except Ds4Error as error:
        if "gave a wrong sum" not in str(error):
            raise


def _our_routes_win(original: Callable[..., dict[str, float]], *args: object) -> dict[str, float]:
    """Nothing can be timed here, and the rehearsal is there to run our kernel's launches."""
    return {name: 2.0 if name == FALLBACK else 1.0 for name in original(*args)}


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


def _shared_with_the_card(original: Callable[[], Any]) -> Any:
    host = original()
    if not (torch.cuda.is_initialized() and torch.cuda.get_device_properties().is_integrated):
        return host
    free, total = torch.cuda.mem_get_info()
    return host._replace(available=free, total=total)


_ALWAYS = "never: no kernel runs on the null GPU"
HOOKS = (
    Hook(
        "vllm_ds4_overlay.plugin.deepseek_v4.ampere.self_test:_mismatch",
        wrapper=lambda _original, _found, _expected: None,
        reason="it compares the Ampere path's kernels with their references",
        until=_ALWAYS,
    ),
    Hook(
        "vllm_ds4_overlay.plugin.deepseek_v4.draft_check:_fault",
        wrapper=_rope_unchecked,
        reason="it reads the draft's RoPE table",
        until=_ALWAYS,
    ),
    *(
        Hook(
            f"vllm_ds4_overlay.transport.selftest.{check}",
            wrapper=_sums_unchecked,
            reason="it compares the all-reduce's sums with the right ones",
            until=_ALWAYS,
        )
        for check in ("batch:CheckBatch._verify", "timer:AllReduceTimer.verify")
    ),
    Hook(
        "vllm_ds4_overlay.transport.selftest.timer:AllReduceTimer.run",
        wrapper=_our_routes_win,
        reason="every route takes the same time, and a tie would leave all sizes to NCCL",
        until=_ALWAYS,
    ),
    Hook(
        "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
        ("scheduler_output", "model_runner_output"),
        wrapper=_one_token_a_step,
        reason="it reads the sampled tokens and the count of accepted drafts",
        until=_ALWAYS,
    ),
    Hook(
        "flashinfer.experimental.b12x.moe.fused_moe._impl:_require_unit_weight_alphas",
        wrapper=lambda *_arguments, **_options: None,
        reason="it reads back scales that vLLM has just filled with ones",
        until=_ALWAYS,
    ),
    Hook(
        "psutil:virtual_memory",
        wrapper=_shared_with_the_card,
        reason="on a DGX Spark, vLLM takes the host's free memory for the GPU's",
        until=_ALWAYS,
    ),
)
