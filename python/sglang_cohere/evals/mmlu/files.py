"""Reads MMLU's CSV files, as published or as a spreadsheet has saved them again."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from sglang_cohere.weights.text_files import TextError, read_text

LETTERS = ("A", "B", "C", "D")
_COLUMNS = 2 + len(LETTERS)
_DELIMITERS = ",;\t|"


class DataError(ValueError):
    """The MMLU files are absent or cannot be read."""


@dataclass(frozen=True)
class Question:
    text: str
    options: tuple[str, ...]
    answer: str


def read_questions(path: Path) -> list[Question]:
    try:
        text = read_text(path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except TextError as error:
        raise DataError(str(error)) from error
    try:
        rows = _rows(text)
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV file: {error}.") from error

    questions: list[Question] = []
    for line, cells in rows:
        if question := _question(cells):
            questions.append(question)
        elif questions or not _is_heading(cells):
            raise DataError(
                f"{path}, line {line}: expected a question, four options and a letter from A to D, "
                f"but found {len(cells)} cells ending in {cells[-1][:40]!r}."
            )
    if not questions:
        raise DataError(f"{path} holds no questions.")
    return questions


def _rows(text: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, under whichever delimiter gives the most questions."""
    text = re.sub(r"\r+\n?", "\n", text)

    def split(delimiter: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        rows = []
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
        return rows

    return max(map(split, _DELIMITERS), key=lambda rows: sum(bool(_question(c)) for _, c in rows))


def _question(cells: list[str]) -> Question | None:
    answer = cells[-1].strip().upper()
    if len(cells) != _COLUMNS or answer not in LETTERS:
        return None
    return Question(cells[0], tuple(cells[1:-1]), answer)


def _is_heading(cells: list[str]) -> bool:
    """Whether a row above the questions is a title or column names, and not a damaged question."""
    if len(cells) == 1:
        return not any(cells[0].count(delimiter) >= _COLUMNS - 1 for delimiter in _DELIMITERS)
    last = cells[-1].strip().lower()
    names = r"answer|correct|label|target|gold|solution|key|^column ?6$|^5$"
    return len(cells) == _COLUMNS and re.search(names, last) is not None
