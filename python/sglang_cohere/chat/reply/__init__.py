"""From the model's text to thinking, an answer, calls and citations."""
