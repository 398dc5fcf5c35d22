"""`sglang-cohere chat`: a conversation in the terminal."""
