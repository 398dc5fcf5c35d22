"""What `verify` found, as a table, as JSON and as a heat map."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sglang_cohere.evals.results import write_result

_CELL = 56
_MARGIN = 72


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["passed", "failed", "skipped", "missed"]
    """Only a target for speed or memory is ever missed."""
    detail: str = ""
    cause: str | None = None
    """The likely cause of a failure."""

    @classmethod
    def that(cls, name: str, holds: object, detail: str = "") -> "Check":
        return cls(name, "passed" if holds else "failed", detail)


@dataclass(frozen=True)
class Retrieval:
    length: int
    depth: float
    """How far into the prompt the fact stands."""
    found: bool


@dataclass
class Report:
    server: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    retrievals: list[Retrieval] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        results = {check.result for check in self.checks}
        return "passed" in results and "failed" not in results

    def as_text(self) -> str:
        lines = [", ".join(f"{key} {value}" for key, value in self.server.items() if value), ""]
        width = max(len(check.name) for check in self.checks)
        for check in self.checks:
            result = "FAILED" if check.result == "failed" else check.result
            lines.append(f"{check.name:{width}}  {result:7}  {check.detail}".rstrip())
        if self.retrievals:
            lengths, depths = self._axes()
            lines += ["", "Fact at " + "".join(f"{length:>8}" for length in lengths) + " tokens"]
            for depth in depths:
                row = (cell.found for cell in self.retrievals if cell.depth == depth)
                lines.append(
                    f"{depth:>7.0%} " + "".join(f"{'found' if f else 'LOST':>8}" for f in row)
                )
        causes = dict.fromkeys(check.cause for check in self.checks if check.cause)
        lines += ["", *(f"Likely cause: {cause}" for cause in causes)]
        return "\n".join([*lines, "Passed." if self.passed else "FAILED."])

    def save(self, file: Path) -> list[Path]:
        write_result(file, "verify", {"passed": self.passed, **dataclasses.asdict(self)})
        if not self.retrievals:
            return [file]
        (picture := file.with_name(f"{file.stem}-retrieval.svg")).write_text(self._heat_map())
        return [file, picture]

    def _axes(self) -> tuple[list[int], list[float]]:
        cells = self.retrievals
        return sorted({cell.length for cell in cells}), sorted({cell.depth for cell in cells})

    def _heat_map(self) -> str:
        lengths, depths = self._axes()
        width, height = (_MARGIN + _CELL * len(axis) for axis in (lengths, depths))

        def label(column: float, row: float, text: str, fill: str = "black") -> str:
            x, y = (_MARGIN + _CELL * (index + 0.5) for index in (column, row))
            return f'<text x="{x}" y="{y + 4}" fill="{fill}">{text}</text>'

        shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
        shapes += [label((len(lengths) - 1) / 2, -1.4, "Tokens"), label(-1.1, -0.8, "Depth")]
        shapes += [label(column, -0.8, str(length)) for column, length in enumerate(lengths)]
        shapes += [label(-1.1, row, f"{depth:.0%}") for row, depth in enumerate(depths)]
        for cell in self.retrievals:
            column = lengths.index(cell.length)
            row = depths.index(cell.depth)
            colour, word = ("#2166ac", "found") if cell.found else ("#b2182b", "lost")
            place = f'x="{_MARGIN + _CELL * column}" y="{_MARGIN + _CELL * row}"'
            shapes.append(
                f'<rect {place} width="{_CELL - 2}" height="{_CELL - 2}" fill="{colour}"/>'
            )
            shapes.append(label(column, row, word, "white"))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'font-family="sans-serif" font-size="12" text-anchor="middle">{"".join(shapes)}</svg>'
        )
