"""Checks a host, and changes nothing on it."""
