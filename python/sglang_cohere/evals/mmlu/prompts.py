"""Turns MMLU's files into few-shot prompts."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sglang_cohere.evals.mmlu.files import LETTERS, DataError, Question, read_questions

USUAL_SHOTS = 5
# SGLang's script drops examples until they fit 1,536 cl100k tokens. Only these two lose any.
_MAX_SHOTS = {"high_school_european_history": 3, "high_school_us_history": 3}


@dataclass(frozen=True)
class Item:
    subject: str
    prompt: str
    answer: str
    shots: int


def make_items(subject: str, examples: Sequence[Question], tests: Sequence[Question]) -> list[Item]:
    topic = subject.replace("_", " ")
    start = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
    start += "".join(f"{_ask(example)} {example.answer}\n\n" for example in examples)
    return [Item(subject, start + _ask(test), test.answer, len(examples)) for test in tests]


def load_items(
    folder: Path, shots: int = USUAL_SHOTS, subjects: int | None = None, names: Sequence[str] = ()
) -> list[Item]:
    """Every question of the first subjects, or of those named, in alphabetical order of subject."""
    # The other files are those that macOS and Excel leave behind.
    files = [f for f in (folder / "test").glob("*_test.csv") if not f.name.startswith((".", "~"))]
    if not files:
        raise DataError(f"{folder / 'test'} holds no files named <subject>_test.csv.")
    known = sorted(file.name.removesuffix("_test.csv") for file in files)
    wanted = {re.sub("[ -]", "_", name.lower()) for name in names}
    if unknown := wanted.difference(known):
        raise DataError(f"There is no subject {min(unknown)}. There are: {', '.join(known)}.")
    items = []
    for subject in sorted(wanted) or known[:subjects]:
        examples = read_questions(folder / "dev" / f"{subject}_dev.csv") if shots else []
        tests = read_questions(folder / "test" / f"{subject}_test.csv")
        items += make_items(subject, examples[: min(shots, _MAX_SHOTS.get(subject, shots))], tests)
    return items


def sample(items: Sequence[Item], count: int, seed: int = 0) -> list[Item]:
    """A uniform sample that keeps the order, so that subjects stay together."""
    chosen = random.Random(seed).sample(range(len(items)), min(count, len(items)))
    return [items[index] for index in sorted(chosen)]


def _ask(question: Question) -> str:
    options = zip(LETTERS, question.options, strict=True)
    return "\n".join([question.text, *(f"{letter}. {text}" for letter, text in options), "Answer:"])
