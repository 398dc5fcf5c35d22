"""Draws a reply as it comes."""

import re
import time

from markdown_it import MarkdownIt
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines
from rich.text import Text

# A terminal would take these for commands.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# With HTML on, `List<int>` would lose its type.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
# Drawing takes time from the model, whose cores it shares.
_SECONDS_BETWEEN_DRAWS = 0.1


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


class Flow:
    """Text that grows. Its finished blocks are printed for good, and the last is drawn anew."""

    def __init__(self, console: Console, is_thinking: bool) -> None:
        self.is_thinking = is_thinking
        self._console = console
        self._open = ""
        self._drawn = 0.0
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._live.start()

    def add(self, text: str) -> None:
        self._open += printable(text)
        if time.monotonic() - self._drawn < _SECONDS_BETWEEN_DRAWS:
            return
        *finished, self._open = self._divided()
        self._live.update(self._last_lines(), refresh=True)
        for part in finished:
            self._console.print(self._rendered(part), *[] if self.is_thinking else [Text()])
        self._drawn = time.monotonic()

    def close(self) -> None:
        self._live.stop()
        self._console.print(self._rendered(self._open))

    def _divided(self) -> list[str]:
        if self.is_thinking:
            return self._open.rsplit("\n", 1)
        # A line that is not whole may yet turn out to belong to the block before it.
        lines = self._open.split("\n")
        tokens = _PARSER.parse("\n".join(lines[:-1]))
        last = max((token.map[0] for token in tokens if token.map and not token.level), default=0)
        return ["\n".join(lines[:last]), "\n".join(lines[last:])] if last else [self._open]

    def _last_lines(self) -> SegmentLines:
        """What has scrolled off the screen could not be drawn again."""
        lines: list[list[Segment]] = self._console.render_lines(
            self._rendered(self._open), pad=False
        )
        # The terminal echoes Ctrl-C at the cursor. After a full line, that would shift the text.
        return SegmentLines([*lines[2 - self._console.height :], []], new_lines=True)

    def _rendered(self, text: str) -> RenderableType:
        if self.is_thinking:
            return Text(text, "dim")
        # A link shows its address, so that its text cannot hide where it leads.
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        return markdown
