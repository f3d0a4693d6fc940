"""Stock vLLM on one rank, as the reference for an architecture that transformers lacks."""

from collections.abc import Callable

from vllm_ds4_overlay.lab.demo.errors import rms_errors, served_logprobs
from vllm_ds4_overlay.lab.demo.server import Completion

ONLY_THE_SIMULATOR = {"VLLM_PLUGINS": "ds4_sim"}
# Both sides round to bf16 and to the FP8 cache, but in other places.
TOLERANCE = 0.04


def errors_against(
    complete: Callable[[list[int], int], Completion], completion: Completion
) -> list[float]:
    """For each step. Where the reference chooses another token, it starts again after ours."""
    tokens, steps = completion.tokens, list[dict[int, float]]()
    while (done := len(steps)) < len(tokens):
        theirs = complete(completion.prompt + tokens[:done], len(tokens) - done)
        for ours, token, step in zip(tokens[done:], theirs.tokens, theirs.logprobs, strict=True):
            steps.append(step)
            if token != ours:
                break
    reference = Completion(completion.prompt, tokens, steps, 0)
    return rms_errors(completion, served_logprobs(reference, len(steps[0])))
