"""The layers that run on our CPU kernels, with packed weights."""
