"""Checkpoint tensors: slicing them by the plan, and writing a tiny one."""
