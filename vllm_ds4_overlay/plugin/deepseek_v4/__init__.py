"""The part of DeepSeek V4 that runs inside vLLM's processes."""
