"""Torch stand-ins for compiled kernels. Parameter names are those that vLLM calls them with."""
