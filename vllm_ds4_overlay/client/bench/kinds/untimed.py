"""Finds tokens that count in a rate although their time does not."""

import bisect

from vllm_ds4_overlay.client.endpoint import Endpoint
from vllm_ds4_overlay.client.reply import Reply

_HELD_BY_A_PARSER = 8
_LARGEST_STEP = 16  # a draft's whole block can come in one event
_MOST_UNTIMED = 0.045  # so that a rate is off by less than `compare` would believe
_MOST_UNSEEN = 0.1  # special tokens have no text, and text can be tokenized in several ways


def came_in_a_burst(reply: Reply) -> bool:
    """Whether many tokens were held back until the first event, or only counted at the last."""
    times, tokens = reply.times, reply.completion_tokens
    if not times or times[0] == times[-1]:
        return tokens > _LARGEST_STEP
    # The events of one burst may take several reads.
    soon = times[0] + (times[-1] - times[0]) / 100
    early, late = reply.tokens_by(soon), 0.0
    if not reply.counts_as_it_goes:  # one event may hold many, which only its text shows
        text = sum(reply.sizes[: bisect.bisect(times, soon)])
        early = max(early, tokens * text / max(1, sum(reply.sizes)))
    elif len(times) > 2 and times[-2] > times[0]:
        rate = (reply.totals[-2] - reply.totals[0]) / (times[-2] - times[0])
        late = tokens - reply.totals[-2] - rate * (times[-1] - times[-2])
    usual = min(_LARGEST_STEP, _HELD_BY_A_PARSER + tokens / len(times))
    return max(early - tokens / 100, late) > max(usual, _MOST_UNTIMED * tokens)


async def hidden_tokens(endpoint: Endpoint, reply: Reply) -> int:
    """The tokens that a final count includes and the text lacks, or 0 if they are few."""
    tokens = reply.completion_tokens
    allowed = max(_LARGEST_STEP, _MOST_UNSEEN * tokens)
    if reply.counts_as_it_goes or tokens - len(reply.times) <= allowed:
        return 0
    calls = "".join(call.name + call.arguments for call in reply.tool_calls.values())
    seen = await endpoint.count_tokens(f".{reply.reasoning}{reply.content}{calls}")
    hidden = tokens - (seen - await endpoint.count_tokens("."))
    return hidden if hidden > allowed else 0
