"""Tells whether a live server is right."""
