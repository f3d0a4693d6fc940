"""Prompts of a wanted length, for a tokenizer that only the server has.

Filler is one word list, shuffled again and again. Tokenizers split at spaces, so every round has
the same number of tokens, and counting one round sizes a prompt of any length.
"""

import random
import secrets
from dataclasses import dataclass
from typing import Any, Self

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.client.endpoint import Endpoint

_SENTENCES = """
time year people way day thing world life hand part child eye place work
week case point group number night home water room mother area money story fact
month book job word business issue side kind head house service friend father power
hour game line end member law car city name team minute idea body back
face level office door health person art war history party result change morning reason
river garden window bridge market letter winter summer island forest engine table paper stone
make know take see come think look want give use find tell ask seem
feel try leave call keep begin help show hear play run move live bring
write sit stand lose pay meet learn lead watch follow stop speak read grow
good new first last long great little old right big high small large early
young few public able quiet bright heavy green narrow simple warm distant careful open
under over after before between through during without against among often never again almost
"""
WORDS = _SENTENCES.split()
_SENTENCE_WORDS = 14
_ROUNDING_TOKENS = 32  # more than a nonce and a part of a round can vary by

CODING_TASK = "Write a Python module for the Sieve of Eratosthenes, with docstrings and unit tests."
TOPICS = (
    "how ocean currents shape the climate",
    "the history of the printing press",
    "how a compiler turns source into machine code",
    "why bridges stand up",
    "how vaccines train the immune system",
    "the economics of container shipping",
    "how orchestras came to have their present form",
    "what telescopes have taught us about galaxies",
)


def essay(index: int) -> str:
    return f"Write a long, detailed essay on {TOPICS[index % len(TOPICS)]}."


def nonce() -> str:
    """A random number, never seeded, so that no cache can hold it. Digits tokenize evenly."""
    return str(10**15 + secrets.randbelow(9 * 10**15))


def filler(words: int, seed: str) -> str:
    generator, round_, text = random.Random(seed), list(WORDS), [""]
    while len(text) <= words:
        generator.shuffle(round_)
        text += round_
    del text[words + 1 :]
    text[_SENTENCE_WORDS::_SENTENCE_WORDS] = [
        f"{word}." for word in text[_SENTENCE_WORDS::_SENTENCE_WORDS]
    ]
    return " ".join(text)


def cold(words: int, task: str) -> str:
    """A prompt that starts with a nonce, so that no prefix cache matches past the template."""
    mark = nonce()
    return f"{mark}:{filler(words, mark)}\n\n{task}"


@dataclass(frozen=True)
class Sizer:
    frame_tokens: int = 0  # the template, the nonce and the task
    tokens_per_word: float = 1.0

    @classmethod
    async def measure(cls, endpoint: Endpoint, task: str, **fields: Any) -> Self:
        mark = nonce()
        empty, full = [
            await endpoint.count_tokens(f"{mark}:{filler(words, mark)} {task}", **fields)
            for words in (0, len(WORDS))
        ]
        if full <= empty:
            raise Ds4Error("the server's token count does not grow with the prompt")
        return cls(empty, (full - empty) / len(WORDS))

    def words(self, context: int) -> int:
        """The filler that brings a prompt to `context` tokens."""
        return max(0, round((context - self.frame_tokens) / self.tokens_per_word))


def room(endpoint: Endpoint, context: int, output_tokens: int) -> int:
    """`context`, less what a prompt at the server's very limit must give up to its answer."""
    if (limit := endpoint.max_model_len) is None:
        return context
    if context > limit or output_tokens >= limit:
        raise BadInputError(
            f"the server takes {limit:,} tokens, too few for a context of {context:,} and "
            f"{output_tokens:,} of output: ask for less"
        )
    return min(context, limit - output_tokens - _ROUNDING_TOKENS - limit // 1000)


def fitting(endpoint: Endpoint, defaults: tuple[int, ...]) -> list[int]:
    """The default contexts that this server can take."""
    limit = endpoint.max_model_len or max(defaults)
    return [context for context in defaults if context <= limit] or [limit // 2]
