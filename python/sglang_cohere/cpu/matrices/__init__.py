"""The forms in which the kernels keep a matrix, and how weights are packed into them."""
