"""The requests and replies of the APIs that SGLang lacks: Cohere's and Ollama's."""
