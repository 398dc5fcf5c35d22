"""The most that one request may hold. `chat/limits.py` has the limits of a conversation."""

MAX_BODY_BYTES = 256 * 2**20
# A text model's conversation may take this much beside what its context can hold, because clients
# send back citations that repeat their documents.
SPARE_BODY_BYTES = 16 * 2**20
# The objects and lists in a conversation's body.
MAX_CONTAINERS = 2**17
# /v1/tokenize and the like take twice this many tokens, even where the context is shorter.
MIN_TOKENISED = 2**18
MAX_IMAGES = 200
# The prompts of a batch, times `n`.
MAX_REPLIES = 16384
MAX_TOP_LOGPROBS = 8192
MAX_STOP_TOKENS = 256
# Positions times the logprobs at each, over all replies. Each takes about 400 bytes and 10 µs.
MAX_LOGPROBS = 2**20
# What a stream that repeats its logprobs may send for each new token, on average.
STREAM_BYTES_PER_TOKEN = 2**17
# These two hold for all of a request's grammars together. `checks/grammar_cost.py` defines a step.
MAX_GRAMMAR_CHARACTERS = 2**20
MAX_GRAMMAR_STEPS = 5_000_000
MAX_GRAMMAR_NESTING = 256
