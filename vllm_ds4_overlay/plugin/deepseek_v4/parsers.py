"""Mends vLLM's `deepseek_v4` parsers. These stand under that name in its two registries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from vllm.parser.deepseek_v4 import DeepSeekV4Parser
from vllm.parser.engine.parser_engine_config import ParserEngineConfig, ParserState
from vllm.parser.engine.registered_adapters import DeepSeekV4ParserReasoningAdapter
from vllm.tokenizers.deepseek_v4_encoding import ASSISTANT_SP_TOKEN
from vllm.tool_parsers.deepseekv4_engine_tool_parser import DeepSeekV4EngineToolParser

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

_TAGS_IN_AN_ANSWER = {(ParserState.CONTENT, "THINK_START"), (ParserState.CONTENT, "THINK_END")}


class _MendedParser(DeepSeekV4Parser):
    @staticmethod
    @cache
    def parser_config(thinking: bool = False) -> ParserEngineConfig:
        """V4's prompt opens the reasoning or closes it, so a tag in the answer is always text.

        vLLM moves what follows a `<think>` there to the reasoning, and drops a `</think>`.
        """
        stock = DeepSeekV4Parser.parser_config(thinking=thinking)
        kept = {key: to for key, to in stock.transitions.items() if key not in _TAGS_IN_AN_ANSWER}
        return replace(stock, transitions=kept)


class ToolParser(DeepSeekV4EngineToolParser):
    _parser_engine_cls = _MendedParser


class ReasoningParser(DeepSeekV4ParserReasoningAdapter):
    _parser_engine_cls = _MendedParser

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
