"""The table of adapters. Every vLLM process loads it, so it imports neither torch nor vLLM."""

from vllm_ds4_overlay.plugin.deepseek_v4.adapter import DeepseekV4Adapter
from vllm_ds4_overlay.plugin.deepseek_v41.adapter import DeepseekV41Adapter

ADAPTERS = (DeepseekV4Adapter(), DeepseekV41Adapter())
BY_CLASS = {
    name: adapter
    for adapter in ADAPTERS
    for name in (adapter.TARGET_CLASS, adapter.WRAPPER_CLASS, *adapter.DRAFT_CLASSES)
    if name
}
