"""OpenAI's chat completions and its Responses API."""
