"""Checkpoints as other tools write them."""
