"""Unmodified library operations, run by the executor and compared with plain torch. See __main__.py."""
