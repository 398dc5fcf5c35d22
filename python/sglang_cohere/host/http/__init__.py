"""What the HTTP process does to a request: checks, tokens and images."""
