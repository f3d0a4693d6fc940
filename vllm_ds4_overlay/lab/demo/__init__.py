"""Real `vllm serve` under the simulator or on one GPU, checked against transformers."""
