"""Replays an agent's session, and counts the tokens that each server reads again."""
