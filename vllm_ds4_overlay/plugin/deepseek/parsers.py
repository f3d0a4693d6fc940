"""Mends vLLM's parsers for V4 and V4.1, whose reasoning has the same form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm.parser.engine.parser_engine_config import ParserEngineConfig, ParserState
from vllm.parser.engine.registered_adapters import DeepSeekV4ParserReasoningAdapter
from vllm.tokenizers.deepseek_v4_encoding import ASSISTANT_SP_TOKEN

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

_TAGS_IN_AN_ANSWER = {(ParserState.CONTENT, "THINK_START"), (ParserState.CONTENT, "THINK_END")}


def mended(stock: Any) -> type:
    """The prompt opens the reasoning or closes it, so a tag in the answer is always text.

    vLLM's parser moves what follows a `<think>` there to the reasoning, and drops a `</think>`.
    """

    class MendedParser(stock):
        @staticmethod
        @cache
        def parser_config(thinking: bool = False) -> ParserEngineConfig:
            config = stock.parser_config(thinking=thinking)
            kept = {k: to for k, to in config.transitions.items() if k not in _TAGS_IN_AN_ANSWER}
            return replace(config, transitions=kept)

    return MendedParser


class MendedReasoning(DeepSeekV4ParserReasoningAdapter):
    def __init__(self, tokenizer: TokenizerLike, *args: object, **kwargs: object) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._is_chat = "chat_template_kwargs" in kwargs

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        """vLLM cuts at the last `</think>`, and with a draft one step can bring two of them."""
        end = self.vocab.get(self.reasoning_end_str)
        content = super().extract_content_ids(input_ids)
        was_cut = end in input_ids and len(content) < len(input_ids)
        return input_ids[input_ids.index(end) + 1 :] if was_cut else content

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """Structured output starts once this holds, and a plain completion writes no `</think>`."""
        if super().is_reasoning_end(input_ids):
            return True
        return not self._is_chat and not self._opens_reasoning(input_ids)

    def _opens_reasoning(self, prompt: Sequence[int]) -> bool:
        """As the chat template does, and a prompt that only quotes the tag does not."""
        tag, assistant = (
            self.vocab.get(self.reasoning_start_str),
            self.vocab.get(ASSISTANT_SP_TOKEN),
        )
        last = next((n for n in reversed(range(len(prompt))) if prompt[n] == tag), None)
        return last == len(prompt) - 1 or bool(last and prompt[last - 1] == assistant)
