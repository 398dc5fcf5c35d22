"""One run that proves a GPU: kernels, logprobs through the launcher, then speed and memory."""
