"""What runs inside vLLM's processes on the null GPU, and nowhere else."""
