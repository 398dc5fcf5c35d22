"""The block that runs on our Triton kernels."""
