"""Plants a fact at several depths of prompts of several lengths, and asks for it."""

import random

from tqdm import tqdm

from sglang_cohere.evals.verify.report import Check, Retrieval
from sglang_cohere.evals.verify.target import Target

_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_MIN_TOKENS = 128
_STEP = 4
_REPLY_TOKENS = 12
# A sound model misses now and then.
_MIN_FOUND = 0.9
_OPENING = "A secret code is hidden in this story.\n\n"
_FACT = "\nThe secret code is {0}. Remember it: {0} is the secret code.\n"
_QUESTION = "\n\nQuestion: What is the secret code?\nAnswer: The secret code is"


def retrieve(target: Target, longest: int | None) -> list[Retrieval]:
    limit = target.longest_prompt - _REPLY_TOKENS
    limit = min(longest or limit, limit)
    if limit < _MIN_TOKENS:
        raise ValueError(
            f"retrieval needs prompts of {_MIN_TOKENS} tokens, and {limit} are allowed"
        )
    lengths = [limit]
    while lengths[0] // _STEP >= _MIN_TOKENS:
        lengths.insert(0, lengths[0] // _STEP)
    cells = [(length, depth) for length in lengths for depth in _DEPTHS]
    return [
        Retrieval(*cell, _finds(target, *cell)) for cell in tqdm(cells, "Retrieval", leave=False)
    ]


def judge(cells: list[Retrieval], window: int | None) -> Check:
    lost = [cell for cell in cells if not cell.found]
    detail = (
        f"{len(cells) - len(lost)} of {len(cells)} facts found, up to {cells[-1].length} tokens"
    )
    if len(cells) - len(lost) >= _MIN_FOUND * len(cells):
        return Check("retrieval", "passed", detail)
    cause = (
        "the model misses facts in short prompts too; if logprobs match, it is too weak for this"
    )
    if window and all(cell.length * (1 - cell.depth) > window for cell in lost):
        cause = "facts beyond the window are lost, so the global layers do not reach them"
    elif all(cell.length > cells[0].length for cell in lost):
        shortest = min(cell.length for cell in lost)
        cause = f"answers fail from {shortest} tokens on; was the model trained for that length?"
    return Check("retrieval", "failed", detail, cause)


def _finds(target: Target, length: int, depth: float) -> bool:
    generator = random.Random(f"{length} {depth}")
    code = str(generator.randrange(10_000, 100_000))
    opening = target.tokenize(_OPENING, first=True)
    fact = target.tokenize(_FACT.format(code))
    question = target.tokenize(_QUESTION)
    room = max(length - len(opening) - len(fact) - len(question), 0)
    story = target.filler(room, generator, first=False)
    cut = round(room * depth)
    prompt = opening + story[:cut] + fact + story[cut:] + question
    return code in target.client.generate(prompt, _REPLY_TOKENS)["text"]
