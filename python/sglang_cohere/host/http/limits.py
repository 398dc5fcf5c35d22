"""The most that one request may hold. `chat/limits.py` has the limits of a conversation."""

MAX_BODY_BYTES = 256 * 2**20
MAX_IMAGES = 200
# The prompts of a batch, times `n`.
MAX_REPLIES = 16384
MAX_TOP_LOGPROBS = 8192
MAX_STOP_TOKENS = 256
