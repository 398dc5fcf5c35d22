"""Runs parts of SGLang with our hooks, each in a process of its own and with no server."""
