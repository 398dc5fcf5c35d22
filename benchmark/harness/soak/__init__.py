"""Drives a server past its pools for a long time, and checks its answers."""
