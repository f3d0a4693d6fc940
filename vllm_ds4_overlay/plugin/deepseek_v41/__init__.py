"""The part of DeepSeek V4.1 that runs inside vLLM's processes."""
