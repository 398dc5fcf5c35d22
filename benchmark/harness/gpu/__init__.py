"""The GPU benchmarks."""
