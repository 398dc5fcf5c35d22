"""Reads MMLU's CSV files, as published or as a spreadsheet or pandas has saved them again."""

import ast
import csv
import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from sglang_cohere.weights.text_files import TextError, read_text

LETTERS = ("A", "B", "C", "D")
_COLUMNS = 2 + len(LETTERS)
_DELIMITERS = ",;\t|"
_HEADING_ROWS = 10
# Spaces, those of no width included.
_BLANK = re.compile(r"[\s\u200b-\u200d\u2060\ufeff]*")
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


class DataError(ValueError):
    """The MMLU files are absent or cannot be read."""


@dataclass(frozen=True)
class Question:
    text: str
    options: tuple[str, ...]
    answer: str


@dataclass(frozen=True)
class _Layout:
    columns: tuple[int, ...]
    """Where the question, its options and its answer are. One column may list all options."""
    width: int

    def question(self, cells: list[str]) -> Question | None:
        if not max(self.columns) < len(cells) <= self.width:
            return None
        text, *options, answer = (cells[column] for column in self.columns)
        answer = answer.strip().upper()
        if len(options) == 1:
            # This is the layout of `datasets`, whose answers count from 0.
            options = _listed_options(options[0])
            answer = dict(zip("0123", LETTERS, strict=True)).get(answer, answer)
        is_whole = len(options) == len(LETTERS) and answer in LETTERS
        return Question(text, tuple(options), answer) if is_whole else None


_USUAL = _Layout(tuple(range(_COLUMNS)), _COLUMNS)
_INDEXED = _Layout(tuple(range(1, _COLUMNS + 1)), _COLUMNS + 1)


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
    layout = _USUAL
    for line, cells in rows:
        if question := layout.question(cells):
            questions.append(_checked(question, path, line))
        elif not questions and (named := _layout_named_by(cells)):
            layout = named
        elif not questions and (question := _INDEXED.question(cells)) and cells[0].isdecimal():
            layout = _INDEXED
            questions.append(_checked(question, path, line))
        elif questions or not _is_heading(cells):
            raise DataError(
                f"{path}, line {line}: expected a question, four options and a letter from A to D, "
                f"but found {len(cells)} cells ending in {cells[-1][:40]!r}."
            )
    if not questions:
        raise DataError(f"{path} holds no questions.")
    return questions


def _checked(question: Question, path: Path, line: int) -> Question:
    if _BLANK.fullmatch(question.text):
        raise DataError(
            f"{path}, line {line}: the question is empty. Fill it in or remove the row."
        )
    for letter, option in zip(LETTERS, question.options, strict=True):
        if _BLANK.fullmatch(option):
            raise DataError(
                f"{path}, line {line}: option {letter} is empty. Fill it in or remove the row. "
                "pandas empties an option such as None, unless it reads with keep_default_na=False."
            )
    return question


def _rows(text: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, under whichever delimiter gives the most questions."""
    text = re.sub(r"\r+\n|\r", "\n", text)

    def split(delimiter: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        rows = []
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
        return rows

    return max(map(split, _DELIMITERS), key=_likeness)


def _likeness(rows: list[tuple[int, list[str]]]) -> int:
    """How many rows read as questions, under the best of the layouts that they may have."""
    named = filter(None, (_layout_named_by(cells) for _, cells in rows[:_HEADING_ROWS]))
    layouts = (_USUAL, _INDEXED, *named)
    return max(sum(bool(layout.question(cells)) for _, cells in rows) for layout in layouts)


def _layout_named_by(header: list[str]) -> _Layout | None:
    """pandas and `datasets` name the columns, add some, and keep them in any order."""
    names = [re.sub(r"[\W_]+", "", cell).lower() for cell in header]

    def column(pattern: str) -> int | None:
        return next((n for n, name in enumerate(names) if re.fullmatch(pattern, name)), None)

    text = column("questions?|questiontext|input|prompt")
    answer = column("(correct)?answer(key)?|correct|label|target|gold|solution|key")
    options = [
        column(f"(option|choice|answer)?{letter.lower()}|(option|choice)s?{index + 1}")
        for index, letter in enumerate(LETTERS)
    ]
    if None in options:
        options = [column("choices|options")]
    columns = [text, *options, answer]
    if None in columns:
        # With no names of its own, pandas numbers the columns.
        columns = [column(str(number)) for number in range(_COLUMNS)]
    found = [place for place in columns if place is not None]
    return _Layout(tuple(found), len(header)) if len(found) == len(columns) else None


def _listed_options(cell: str) -> list[str]:
    """Reads a list as Python, NumPy or JSON prints it. NumPy's has no commas."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(literal) for literal in _STRING_LITERAL.findall(cell)]
    except (SyntaxError, ValueError):
        return []


def _is_heading(cells: list[str]) -> bool:
    """Whether a row above the questions is a title or column names, and not a damaged question."""
    if len(cells) == 1:
        return not any(cells[0].count(delimiter) >= _COLUMNS - 1 for delimiter in _DELIMITERS)
    last = cells[-1].strip().lower()
    names = r"answer|correct|label|target|gold|solution|key|^column ?6$|^5$"
    return len(cells) == _COLUMNS and re.search(names, last) is not None
