"""How SGLang loads, replaces and reads the weights of our models."""
