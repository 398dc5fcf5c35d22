"""Keeps the keys and values of prompts on disk. docs/prompt-cache.md has the format."""
