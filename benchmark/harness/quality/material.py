"""The text that quality is measured on, all of it from MMLU."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from sglang_cohere.evals.mmlu.files import read_questions
from sglang_cohere.evals.mmlu.prompts import Item, load_items, sample
from sglang_cohere.evals.reference import shared_start

PASSAGE_TOKENS = 500
# Their questions are paragraphs of prose.
_PROSE_SUBJECTS = (
    "high_school_european_history",
    "high_school_world_history",
    "professional_law",
    "professional_psychology",
)
# Few subjects, so that few sets of examples need computing.
_QUESTION_SUBJECTS = 3


@dataclass(frozen=True)
class Material:
    tokenizer: Tokenizer
    passages: list[list[int]]
    """Each has a token more than is scored."""
    items: list[Item]

    def subjects(self) -> list[tuple[list[int], list[list[int]]]]:
        """For each subject, the tokens that its prompts share and the rest of each."""
        groups = []
        for _, items in itertools.groupby(self.items, key=lambda item: item.subject):
            prompts = [self.tokenizer.encode(item.prompt).ids for item in items]
            shared = shared_start(prompts)
            groups.append((shared, [prompt[len(shared) :] for prompt in prompts]))
        return groups


def load_material(mmlu: Path, tokenizer: Tokenizer, tokens: int, questions: int) -> Material:
    texts = [
        tokenizer.encode("\n\n".join(question.text for question in read_questions(file))).ids
        for file in (mmlu / "test" / f"{subject}_test.csv" for subject in _PROSE_SUBJECTS)
    ]
    passages = [
        texts[index % len(texts)][index // len(texts) * PASSAGE_TOKENS :][: PASSAGE_TOKENS + 1]
        for index in range(-(-tokens // PASSAGE_TOKENS))
    ]
    items = sample(load_items(mmlu, subjects=_QUESTION_SUBJECTS), questions)
    return Material(tokenizer, passages, items)
