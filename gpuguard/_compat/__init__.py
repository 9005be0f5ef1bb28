"""Compatibility tables, and pure rules over them."""
