"""Speculative decoding on our CPU platform."""
