"""One person, one downloaded Q4_K_M file, and the servers that can run it."""
