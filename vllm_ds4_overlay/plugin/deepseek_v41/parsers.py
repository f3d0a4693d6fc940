"""These stand under the name `deepseek_v41` in vLLM's two registries of parsers."""

from vllm.parser.deepseek_v41 import DeepSeekV41Parser
from vllm.tool_parsers.deepseekv41_engine_tool_parser import DeepSeekV41EngineToolParser

from vllm_ds4_overlay.plugin.deepseek.parsers import MendedReasoning, mended

_Parser = mended(DeepSeekV41Parser)


class ToolParser(DeepSeekV41EngineToolParser):
    _parser_engine_cls = _Parser


class ReasoningParser(MendedReasoning):
    _parser_engine_cls = _Parser
