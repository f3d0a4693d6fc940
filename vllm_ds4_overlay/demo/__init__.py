"""Real `vllm serve` under the simulator, checked against transformers."""
