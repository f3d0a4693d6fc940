"""The diffs in `patches/`: reading them, and applying them to a vLLM folder."""
