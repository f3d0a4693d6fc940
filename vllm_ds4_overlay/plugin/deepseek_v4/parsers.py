"""These stand under the name `deepseek_v4` in vLLM's two registries of parsers."""

from vllm.parser.deepseek_v4 import DeepSeekV4Parser
from vllm.tool_parsers.deepseekv4_engine_tool_parser import DeepSeekV4EngineToolParser

from vllm_ds4_overlay.plugin.deepseek.parsers import MendedReasoning, mended

_Parser = mended(DeepSeekV4Parser)


class ToolParser(DeepSeekV4EngineToolParser):
    _parser_engine_cls = _Parser


class ReasoningParser(MendedReasoning):
    _parser_engine_cls = _Parser
