"""What the benchmark scripts share. The wheel does not ship it."""
