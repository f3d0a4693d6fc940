"""Serve DeepSeek V4 on three, five, six or seven GPUs with an official vLLM."""
