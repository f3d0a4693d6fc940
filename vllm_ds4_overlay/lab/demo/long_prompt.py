"""A prompt with more keys than the indexer keeps, and the rule that judges what it drops.

A wrong choice of keys moves a random model's answer by little more than rounding does. So the keys
themselves are compared with stock vLLM's, row by row and on every rank.
"""

import json
import math
from dataclasses import dataclass
from statistics import fmean

from vllm_ds4_overlay.lab.demo.server import Completion, Server, random_prompt

LENGTH = 2500
FLAGS = (
    "--worker-extension-cls",
    "vllm_ds4_overlay.plugin.deepseek_v4.indexer_recorder.IndexerRecorder",
)
KEPT, TOKENS_PER_KEY = 512, 4  # as in Flash
# The rows that drop 64 keys or more. The last one is decoded.
JUDGED = range(TOKENS_PER_KEY * (KEPT + 64) - 1, LENGTH + 1)
LEAST_AGREEMENT = 0.5  # A choice by chance shares under a fifth of the dropped keys.
_NEW_TOKENS, _ONLY_TOKEN = 8, 9


@dataclass(frozen=True)
class Answer:
    completion: Completion
    selected: dict[int, dict[int, list[int]]]  # by rank and position
    scorers: set[int]  # the ranks that got a share of the judged rows, if those were split


def ask(server: Server, vocab: int) -> Answer:
    """The server needs `FLAGS`, and no other request. Every server must write the same tokens."""
    prompt = random_prompt(LENGTH, vocab)
    completion = server.complete(prompt, _NEW_TOKENS, allowed_token_ids=[_ONLY_TOKEN])
    answer = Answer(completion, {}, set())
    for path in server.log_path.parent.glob("selected-*.jsonl"):
        rows = answer.selected[int(path.stem.removeprefix("selected-"))] = {}
        # A step that the server runs ahead may be adding a line.
        for step in map(json.loads, path.read_text().split("\n")[:-1]):
            judged = {at: k for at, k in enumerate(step["keys"], step["start"]) if at in JUDGED}
            rows |= judged
            if judged:
                answer.scorers.update(rank for rank, share in enumerate(step["shares"]) if share)
    return answer


def judge(answer: Answer, stock: Answer, tp: int, noise: float) -> tuple[bool, str]:
    """The verdict, and its line. `noise` is how far either server may be from the true answer."""
    if tp > 1 and len(answer.scorers) < 2:
        return False, "FAIL: the long prompt did not reach the split indexer"
    agreements = {
        (rank, at): _agreement(at, answer.selected.get(rank, {}), stock.selected.get(0, {}))
        for rank in sorted(answer.scorers) or [0]
        for at in JUDGED
    }
    (rank, at), least = min(agreements.items(), key=lambda item: item[1])
    if least < LEAST_AGREEMENT:
        return False, (
            f"FAIL: at position {at}, the indexer of rank {rank} and stock vLLM's agree on "
            f"{least:.0%} of the keys to drop (limit {LEAST_AGREEMENT:.0%})"
        )
    error, limit = fmean(answer.completion.errors(stock.completion.logprobs)), math.sqrt(2) * noise
    return error <= limit, (
        f"{'PASS' if error <= limit else 'FAIL'}: after {LENGTH:,} tokens, TP {tp} differs from "
        f"stock vLLM by {error:.3f} (limit {limit:.3f}), and its indexer drops "
        f"{fmean(agreements.values()):.0%} of the same keys (worst row {least:.0%})"
    )


def _agreement(at: int, ours: dict[int, list[int]], stock: dict[int, list[int]]) -> float:
    """It is 0 if either row is missing, or does not keep as many real keys as it should."""
    visible = set(range((at + 1) // TOKENS_PER_KEY))
    dropped = [visible.difference(rows.get(at, ())) for rows in (ours, stock)]
    if any(len(keys) != len(visible) - KEPT for keys in dropped):
        return 0.0
    return len(set.intersection(*dropped)) / len(dropped[0])
