"""Cohere's API, in its two versions."""
