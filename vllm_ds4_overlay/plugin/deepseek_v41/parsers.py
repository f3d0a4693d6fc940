"""Gives vLLM's `deepseek_v41` parsers the mends of V4's, whose reasoning has the same form."""

from dataclasses import replace
from functools import cache

from vllm.parser.deepseek_v41 import DeepSeekV41Parser
from vllm.parser.engine.parser_engine_config import ParserEngineConfig
from vllm.tool_parsers.deepseekv41_engine_tool_parser import DeepSeekV41EngineToolParser

from vllm_ds4_overlay.plugin.deepseek_v4 import parsers as v4


class _MendedParser(DeepSeekV41Parser):
    @staticmethod
    @cache
    def parser_config(thinking: bool = False) -> ParserEngineConfig:
        stock = DeepSeekV41Parser.parser_config(thinking=thinking)
        kept = {k: to for k, to in stock.transitions.items() if k not in v4._TAGS_IN_AN_ANSWER}
        return replace(stock, transitions=kept)


class ToolParser(DeepSeekV41EngineToolParser):
    _parser_engine_cls = _MendedParser


class ReasoningParser(v4.ReasoningParser):
    _parser_engine_cls = _MendedParser
