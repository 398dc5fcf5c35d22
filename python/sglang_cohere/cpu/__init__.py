"""The CPU kernels and their references. Nothing here imports SGLang."""
