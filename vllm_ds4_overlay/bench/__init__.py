"""Measures and checks a live OpenAI-compatible server."""
