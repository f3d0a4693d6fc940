"""From a profile to the `vllm serve` command and environment of each node."""
