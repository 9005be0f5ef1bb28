"""Slower ways to the same result."""
