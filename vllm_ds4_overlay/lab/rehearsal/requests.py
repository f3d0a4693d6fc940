"""The requests that take a rehearsed server through prefill and decode steps."""

import httpx

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.lab.rehearsal.checkpoint import VOCABULARY

_NEW_TOKENS = 6
_MOST_STREAMS = 64
_LONG_PROMPT = 28_000  # several chunks, of which the last are long enough to split the indexer


def send_requests(client: httpx.Client, max_num_seqs: int | None) -> None:
    """A short request and a long one that sample, and then a full batch of greedy ones."""
    model = client.get("/v1/models").raise_for_status().json()["data"][0]

    def complete(length: int, streams: int = 1, **sampling: float) -> None:
        tokens = range(min(length, model["max_model_len"] - _NEW_TOKENS))
        prompts = [[(stream + 7 * n) % VOCABULARY for n in tokens] for stream in range(streams)]
        request = {"model": model["id"], "prompt": prompts, "max_tokens": _NEW_TOKENS, **sampling}
        reply = client.post("/v1/completions", json=request | {"ignore_eos": True}, timeout=None)
        if not reply.is_success:
            raise Ds4Error(f"a request failed: {reply.text}")

    complete(12)
    complete(_LONG_PROMPT, top_p=0.95)
    complete(5, min(max_num_seqs or _MOST_STREAMS, _MOST_STREAMS), temperature=0)
