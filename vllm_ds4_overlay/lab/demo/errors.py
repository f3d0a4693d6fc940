"""How far a server's log-probabilities lie from a reference's."""

import torch

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.lab.demo.server import Completion


def served_logprobs(completion: Completion, vocab_size: int) -> torch.Tensor:
    vocabulary = range(vocab_size)
    if any(step.keys() != set(vocabulary) for step in completion.logprobs):
        raise Ds4Error(f"the server reported other token ids than 0 to {vocabulary[-1]}")
    return torch.tensor([[step[token] for token in vocabulary] for step in completion.logprobs])


def rms_errors(completion: Completion, expected: torch.Tensor) -> list[float]:
    """For each step, over the whole vocabulary."""
    served = served_logprobs(completion, expected.shape[1])
    return (served - expected).square().mean(-1).sqrt().nan_to_num(torch.inf).tolist()
