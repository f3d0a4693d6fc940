"""Keeps a service alive: restarts every rank when it is dead, and never when it is busy."""
