"""Real coding agents, and what they need for a session."""
